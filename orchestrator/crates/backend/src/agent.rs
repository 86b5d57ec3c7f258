//! The host's end of the protocol. It trusts nothing that the agent sends: every frame is bounded in size,
//! and the windows bound what is held for each channel.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flashpan_host::last_lines;
use flashpan_protocol::resident::Ask;
use flashpan_protocol::{Blame, CHUNK, Decoder, Frame, Reply, Request, Stream, VERSION, WINDOW, cost};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::task::AbortHandle;

/// The window, one frame of overshoot, and a closing message.
const MAX_UNREAD: usize = WINDOW + 2 * cost(CHUNK);

/// More than any request holds, so only an agent that grants credit without reading gets here.
const MAX_UNSENT: usize = 256 << 20;

/// A connection to an agent. Dropping it hangs up.
#[derive(Debug)]
pub struct Agent {
    shared: Arc<Shared>,
    task: AbortHandle,
}

/// Opens channels from another thread. Once the [`Agent`] is dropped, they all fail.
#[derive(Debug, Clone)]
pub struct Opener {
    shared: Arc<Shared>,
}

/// One request and its answers. Dropping it closes the channel.
#[derive(Debug)]
pub struct Channel {
    input: Input,
    events: mpsc::UnboundedReceiver<(Event, usize)>,
    /// Consumed, but not yet credited to the agent.
    consumed: usize,
}

/// The half of a channel that sends data.
#[derive(Debug, Clone)]
pub struct Input {
    id: u32,
    shared: Arc<Shared>,
    credit: Arc<Semaphore>,
}

#[derive(Debug)]
pub enum Event {
    Reply(Reply),
    Data(Stream, Vec<u8>),
}

/// The agent could not do as it was asked.
#[derive(Debug, thiserror::Error)]
#[error("the agent failed: {message}")]
pub struct Refused {
    pub message: String,
    pub blame: Blame,
}

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    wake_writer: Notify,
    ended: Notify,
}

#[derive(Debug, Default)]
struct State {
    last_id: u32,
    channels: HashMap<u32, Route>,
    unsent: Vec<u8>,
    /// Why the connection ended.
    broken: Option<String>,
    /// How much of `unsent` may still go on this socket, once the agent has been asked to park.
    gate: Option<usize>,
    /// A closed channel is reported at once, since a command may be waiting for it.
    is_prompt: bool,
    /// What may still come for closed channels. Without a bound, an agent could keep a core busy for good.
    strays: usize,
}

#[derive(Debug)]
struct Route {
    events: mpsc::UnboundedSender<(Event, usize)>,
    credit: Arc<Semaphore>,
    unread: usize,
}

impl Agent {
    pub fn new(socket: UnixStream) -> Agent {
        let shared = Arc::new(Shared::default());
        Agent { task: Agent::carry(Arc::clone(&shared), socket), shared }
    }

    fn carry(ours: Arc<Shared>, socket: UnixStream) -> AbortHandle {
        let (reader, writer) = socket.into_split();
        let task = tokio::spawn(async move {
            let Err(error) = tokio::select! {
                ended = ours.read(reader) => ended,
                ended = ours.write(writer) => ended,
            };
            ours.end(&error);
        });
        task.abort_handle()
    }

    pub fn close_promptly(&self) {
        self.shared.state().is_prompt = true;
    }

    /// Gives up the socket with nothing in flight, so that every channel can go on after [`Agent::rejoin`].
    pub async fn park(&mut self) -> Result<()> {
        self.open(Request::Resident(Ask::Park)).expect(&Reply::Done).await?;
        self.task.abort();
        Ok(())
    }

    pub fn rejoin(&mut self, socket: UnixStream) {
        self.shared.state().gate = None;
        self.task = Agent::carry(Arc::clone(&self.shared), socket);
    }

    /// Runs the blocking work that starts a sandbox, and connects to the socket that it returns.
    pub async fn launch<T: Send + 'static>(
        start: impl FnOnce() -> Result<(std::os::unix::net::UnixStream, T)> + Send + 'static,
    ) -> Result<(Agent, T)> {
        let (socket, wall) = tokio::task::spawn_blocking(start).await??;
        socket.set_nonblocking(true)?;
        Ok((Agent::new(UnixStream::from_std(socket)?), wall))
    }

    pub fn is_connected(&self) -> bool {
        self.shared.is_connected()
    }

    pub fn open(&self, request: Request) -> Channel {
        self.opener().open(request)
    }

    pub fn opener(&self) -> Opener {
        Opener { shared: Arc::clone(&self.shared) }
    }

    pub async fn greet(&self) -> Result<()> {
        self.opener().greet().await
    }
}

impl Opener {
    pub async fn greet(&self) -> Result<()> {
        self.open(Request::Hello).expect(&Reply::Hello { version: VERSION }).await
    }

    pub fn is(&self, other: &Opener) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// Gives the sandbox up. Whoever owns it hears why, and destroys it.
    pub fn sever(&self, why: &str) {
        self.shared.end(&anyhow!("{why}"));
    }

    pub async fn lost(&self) {
        let ended = self.shared.ended.notified();
        if self.is_connected() {
            ended.await;
        }
    }

    pub fn is_connected(&self) -> bool {
        self.shared.is_connected()
    }

    /// Requests reach the agent in the order that they are opened in.
    pub fn open(&self, request: Request) -> Channel {
        let (sender, events) = mpsc::unbounded_channel();
        let credit = Arc::new(Semaphore::new(WINDOW));
        let mut state = self.shared.state();
        state.last_id += 1;
        let id = state.last_id;
        if state.broken.is_none() {
            state.channels.insert(id, Route { events: sender, credit: Arc::clone(&credit), unread: 0 });
        } else {
            credit.close();
        }
        drop(state);
        self.shared.send(id, &Frame::Message(request));
        Channel { input: Input { id, shared: Arc::clone(&self.shared), credit }, events, consumed: 0 }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.task.abort();
        self.shared.end(&anyhow!("the connection was closed"));
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_connected(&self) -> bool {
        self.state().broken.is_none()
    }

    fn send(&self, id: u32, frame: &Frame<Request>) {
        let mut state = self.state();
        if state.broken.is_none() {
            frame.encode(id, &mut state.unsent);
            if matches!(frame, Frame::Message(Request::Resident(Ask::Park))) {
                state.gate = Some(state.unsent.len());
            }
            self.wake_writer.notify_one();
        }
    }

    fn end(&self, why: &anyhow::Error) {
        let mut state = self.state();
        state.broken.get_or_insert_with(|| last_lines(format!("{why:#}").as_bytes(), 1));
        state.channels.drain().for_each(|(_, route)| route.credit.close());
        self.ended.notify_waiters();
    }

    fn broken(&self) -> anyhow::Error {
        anyhow!(
            "lost the sandbox's agent: {}",
            self.state().broken.as_deref().unwrap_or("the channel is closed")
        )
    }

    async fn write(&self, mut writer: OwnedWriteHalf) -> Result<std::convert::Infallible> {
        loop {
            let batch = self.state().batch();
            writer.write_all(&batch).await?;
            self.wake_writer.notified().await;
        }
    }

    async fn read(&self, mut reader: OwnedReadHalf) -> Result<std::convert::Infallible> {
        let (mut decoder, mut bytes) = (Decoder::new(CHUNK), Vec::with_capacity(CHUNK));
        loop {
            bytes.clear();
            ensure!(reader.read_buf(&mut bytes).await? > 0, "it hung up");
            decoder.push(&bytes);
            while let Some((id, frame, length)) = decoder.pop()? {
                self.state().deliver(id, frame, cost(length))?;
            }
        }
    }
}

impl State {
    fn batch(&mut self) -> Vec<u8> {
        match &mut self.gate {
            Some(length) => self.unsent.drain(..std::mem::take(length)).collect(),
            None => std::mem::take(&mut self.unsent),
        }
    }

    fn deliver(&mut self, id: u32, frame: Frame<Reply>, cost: usize) -> Result<()> {
        ensure!(self.unsent.len() < MAX_UNSENT, "it has stopped reading");
        ensure!(id <= self.last_id, "it used a channel that was never opened");
        let Some(route) = self.channels.get_mut(&id) else {
            // Frames may cross a close.
            self.strays = self.strays.checked_sub(cost).context("it went on sending to closed channels")?;
            return Ok(());
        };
        let event = match frame {
            Frame::Message(reply) => Event::Reply(reply),
            Frame::Data(stream, bytes) => Event::Data(stream, bytes),
            Frame::Credit(0) => bail!("it granted nothing"),
            Frame::Credit(amount) => {
                ensure!(route.credit.available_permits() + amount as usize <= WINDOW, "it granted too much");
                route.credit.add_permits(amount as usize);
                return Ok(());
            }
            Frame::End | Frame::Close => bail!("it sent a frame that only the host may"),
        };
        route.unread += cost;
        ensure!(route.unread <= MAX_UNREAD, "it overran a window");
        // The receiver may be on its way out.
        let _ = route.events.send((event, cost));
        Ok(())
    }
}

impl Channel {
    pub fn input(&self) -> Input {
        self.input.clone()
    }

    /// The agent's failures become [`Refused`]. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Result<Event> {
        let Input { id, shared, .. } = &self.input;
        let (event, cost) = self.events.recv().await.ok_or_else(|| shared.broken())?;
        self.consumed += cost;
        if self.consumed >= WINDOW / 4 {
            let amount = std::mem::take(&mut self.consumed);
            shared.state().channels.entry(*id).and_modify(|route| route.unread -= amount);
            shared.send(*id, &Frame::Credit(u32::try_from(amount)?));
        }
        match event {
            Event::Reply(Reply::Failed { message, blame }) => {
                Err(Refused { message: last_lines(message.as_bytes(), 3), blame }.into())
            }
            event => Ok(event),
        }
    }

    /// Sends a file's content. A refusal ends the wait for the agent's window.
    pub async fn send(&mut self, content: &[u8]) -> Result<()> {
        let input = self.input();
        tokio::select! {
            biased;
            sent = input.send(content) => sent,
            answer = self.next() => Err(answer.err().unwrap_or_else(|| anyhow!("the agent answered out of turn"))),
        }
    }

    pub async fn expect(&mut self, wanted: &Reply) -> Result<()> {
        match self.next().await? {
            Event::Reply(reply) if reply == *wanted => Ok(()),
            _ => bail!("the agent did not answer with {wanted:?}"),
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let Input { id, shared, credit } = &self.input;
        credit.close();
        let mut state = shared.state();
        if state.channels.remove(id).is_some() {
            state.strays = state.strays.saturating_add(2 * MAX_UNREAD);
            // It goes with the next frame: waking the guest for it alone would be a waste.
            Frame::<Request>::Close.encode(*id, &mut state.unsent);
            state.is_prompt.then(|| shared.wake_writer.notify_one());
        }
    }
}

impl Input {
    /// Waits while the agent's window is full.
    pub async fn send(&self, bytes: &[u8]) -> Result<()> {
        for chunk in bytes.chunks(CHUNK) {
            let permits = self.credit.acquire_many(u32::try_from(cost(chunk.len()))?).await;
            permits.map_err(|_| self.shared.broken())?.forget();
            self.shared.send(self.id, &Frame::Data(Stream::Main, chunk.to_vec()));
        }
        Ok(())
    }

    pub fn end(self) {
        self.shared.send(self.id, &Frame::End);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the first channel's owner hears last, after a stand-in agent has sent these frames.
    async fn last_word(frames: &[(u32, Frame<Reply>)]) -> String {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let agent = Agent::new(ours);
        let mut channel = agent.open(Request::Hello);
        let mut wire = Vec::new();
        for (id, frame) in frames {
            frame.encode(*id, &mut wire);
        }
        // The host may hang up part-way.
        let _ = theirs.write_all(&wire).await;
        let _ = theirs.shutdown().await;
        while agent.is_connected() {
            tokio::task::yield_now().await;
        }
        loop {
            if let Err(error) = channel.next().await {
                return error.to_string();
            }
        }
    }

    fn data(length: usize) -> (u32, Frame<Reply>) {
        (1, Frame::Data(Stream::Main, vec![0; length]))
    }

    #[tokio::test]
    async fn an_agent_within_its_window_is_heard_out() {
        assert!(last_word(&vec![data(CHUNK); 4]).await.ends_with("it hung up"));
    }

    #[tokio::test]
    async fn an_agent_that_ignores_its_window_is_dropped() {
        assert!(last_word(&vec![data(CHUNK); 8]).await.ends_with("it overran a window"));
    }

    #[tokio::test]
    async fn a_flood_of_empty_frames_overruns_the_window_too() {
        assert!(last_word(&vec![data(0); 10_000]).await.ends_with("it overran a window"));
    }

    #[tokio::test]
    async fn an_oversized_frame_ends_the_connection() {
        assert!(last_word(&[data(CHUNK + 1)]).await.contains("exceeds the limit"));
    }

    #[tokio::test]
    async fn unearned_credit_ends_the_connection() {
        assert!(last_word(&[(1, Frame::Credit(1))]).await.ends_with("it granted too much"));
    }
}
