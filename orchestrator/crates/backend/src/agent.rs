//! The host's end of the agent's protocol.
//!
//! Nothing that the agent sends is trusted: every frame is bounded in size, and the windows bound what is held for each
//! channel.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flashpan_host::shortage::FlatError;
use flashpan_host::{last_lines, lock, with_cure};
use flashpan_protocol::long_lived::LongLivedRequest;
use flashpan_protocol::{
    CHUNK_BYTES, FailureKind, Frame, FrameDecoder, Reply, Request, Stream, VERSION, WINDOW_BYTES, window_cost,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::task::AbortHandle;

/// The most that a channel holds unread: the window, one frame of overshoot, and a closing message.
const MAX_UNREAD: usize = WINDOW_BYTES + 2 * window_cost(CHUNK_BYTES);

/// The most that waits to be sent. No request holds this much, so only an agent that grants credit without reading
/// reaches it.
const MAX_UNSENT: usize = 256 << 20;

/// A long-lived sandbox has any number of callers, who may hang up and leave their bytes behind. Data waits while this
/// much is unsent, and requests are refused while twice as much is. So an agent that has hung costs little memory.
const MAX_BACKLOG: usize = 2 << 20;

/// An `AgentClient` owns the connection to a sandbox's agent. Dropping it hangs up.
#[derive(Debug)]
pub struct AgentClient {
    connection: Arc<Connection>,
    task: AbortHandle,
}

/// An `AgentHandle` opens channels on an [`AgentClient`]'s connection from any task or thread. Once the client is
/// dropped, they all fail.
#[derive(Debug, Clone)]
pub struct AgentHandle {
    connection: Arc<Connection>,
}

/// A `Channel` carries one request and its answers. Dropping it closes the channel.
#[derive(Debug)]
pub struct Channel {
    input: ChannelInput,
    events: mpsc::UnboundedReceiver<Received>,
    /// How much of the window has been read, but not yet credited to the agent.
    consumed: usize,
}

/// A `ChannelInput` is the half of a [`Channel`] that sends data to the agent.
#[derive(Debug, Clone)]
pub struct ChannelInput {
    id: u32,
    connection: Arc<Connection>,
    credit: Arc<Semaphore>,
}

/// A `ChannelEvent` is one thing that the agent has sent on a channel.
#[derive(Debug)]
pub enum ChannelEvent {
    Reply(Reply),
    Data(Stream, Vec<u8>),
}

/// An `AgentError` is the agent's report that it could not carry out a request.
#[derive(Debug, thiserror::Error)]
#[error("the agent failed: {message}")]
pub struct AgentError {
    pub message: String,
    pub blame: FailureKind,
}

/// `Received` is an event that has not been read yet, and what it takes from its channel's window.
#[derive(Debug)]
struct Received {
    event: ChannelEvent,
    cost: usize,
}

#[derive(Debug, Default)]
struct Connection {
    state: Mutex<ConnectionState>,
    wake_writer: Notify,
    ended: Notify,
    /// It is notified when the writer takes what was unsent, and when the connection ends.
    drained: Notify,
}

#[derive(Debug, Default)]
struct ConnectionState {
    last_id: u32,
    channels: HashMap<u32, ChannelState>,
    unsent: Vec<u8>,
    /// Why the connection ended.
    broken: Option<FlatError>,
    /// How much of `unsent` may still go out on this socket, once the agent has been asked to park.
    bytes_until_park: Option<usize>,
    /// Whether a channel's close is sent at once, and the backlog is bounded.
    is_long_lived: bool,
    /// How much may still arrive for closed channels. Without a bound, an agent could keep a core busy for good.
    stray_budget: usize,
}

#[derive(Debug)]
struct ChannelState {
    events: mpsc::UnboundedSender<Received>,
    credit: Arc<Semaphore>,
    unread: usize,
}

impl AgentClient {
    /// Speaks to the agent at the other end of `socket`.
    pub fn new(socket: UnixStream) -> AgentClient {
        let (reader, writer) = socket.into_split();
        AgentClient::over(reader, writer)
    }

    /// Speaks to an agent over the two halves of any stream.
    pub fn over(
        reader: impl AsyncRead + Unpin + Send + 'static,
        writer: impl AsyncWrite + Unpin + Send + 'static,
    ) -> AgentClient {
        let connection = Arc::new(Connection::default());
        AgentClient { task: AgentClient::spawn_io(Arc::clone(&connection), reader, writer), connection }
    }

    /// Starts the task that moves frames in both directions, until either direction fails.
    fn spawn_io(
        connection: Arc<Connection>,
        reader: impl AsyncRead + Unpin + Send + 'static,
        writer: impl AsyncWrite + Unpin + Send + 'static,
    ) -> AbortHandle {
        let task = tokio::spawn(async move {
            let Err(error) = tokio::select! {
                ended = connection.read(reader) => ended,
                ended = connection.write(writer) => ended,
            };
            connection.end(&error);
        });
        task.abort_handle()
    }

    /// Sends each channel's close at once from now on, since a command may be waiting for it, and bounds the backlog.
    pub fn make_long_lived(&self) {
        self.connection.state().is_long_lived = true;
    }

    /// Gives up the socket with nothing in flight, so that every channel can go on after [`AgentClient::rejoin`].
    pub(crate) async fn park(&mut self) -> Result<()> {
        self.open(Request::LongLived(LongLivedRequest::PrepareSnapshot)).expect(&Reply::Done).await?;
        self.task.abort();
        Ok(())
    }

    /// Continues a parked connection on a new socket.
    pub(crate) fn rejoin(&mut self, socket: UnixStream) {
        self.connection.state().bytes_until_park = None;
        let (reader, writer) = socket.into_split();
        self.task = AgentClient::spawn_io(Arc::clone(&self.connection), reader, writer);
    }

    /// Runs the blocking work that starts a sandbox, and connects to the socket that it returns.
    pub(crate) async fn launch<T: Send + 'static>(
        start: impl FnOnce() -> Result<(std::os::unix::net::UnixStream, T)> + Send + 'static,
    ) -> Result<(AgentClient, T)> {
        let (socket, isolation) = tokio::task::spawn_blocking(start).await??;
        socket.set_nonblocking(true)?;
        Ok((AgentClient::new(UnixStream::from_std(socket)?), isolation))
    }

    /// Returns false once the connection has ended.
    pub fn is_connected(&self) -> bool {
        self.connection.is_connected()
    }

    /// Sends `request` on a new channel.
    pub fn open(&self, request: Request) -> Channel {
        self.handle().open(request)
    }

    /// Returns a handle that opens channels on this connection.
    pub fn handle(&self) -> AgentHandle {
        AgentHandle { connection: Arc::clone(&self.connection) }
    }

    /// Checks that the agent answers, and speaks this version of the protocol.
    pub async fn ping(&self) -> Result<()> {
        self.handle().ping().await
    }
}

impl AgentHandle {
    /// Checks that the agent answers, and speaks this version of the protocol.
    pub async fn ping(&self) -> Result<()> {
        self.read_clock().await.map(drop)
    }

    /// Does as [`AgentHandle::ping`], and returns the agent's time since the Unix epoch if it reports that.
    pub(crate) async fn read_clock(&self) -> Result<Option<Duration>> {
        match self.open(Request::Hello).next().await? {
            ChannelEvent::Reply(Reply::Hello { version: VERSION, since_epoch }) => Ok(since_epoch),
            _ => bail!("the agent did not answer that it speaks version {VERSION} of the protocol"),
        }
    }

    /// Returns whether [`AgentClient::make_long_lived`] has been called.
    pub(crate) fn is_long_lived(&self) -> bool {
        self.connection.state().is_long_lived
    }

    /// Returns whether both handles belong to one connection.
    pub fn is_same(&self, other: &AgentHandle) -> bool {
        Arc::ptr_eq(&self.connection, &other.connection)
    }

    /// Ends the connection. The sandbox's owner gets `why` as an error, and destroys the sandbox.
    pub fn disconnect(&self, why: &str) {
        self.connection.end(&anyhow!("{why}"));
    }

    /// Waits until the connection has ended.
    pub async fn disconnected(&self) {
        let ended = self.connection.ended.notified();
        if self.is_connected() {
            ended.await;
        }
    }

    /// Returns false once the connection has ended.
    pub fn is_connected(&self) -> bool {
        self.connection.is_connected()
    }

    /// Does as [`AgentHandle::open`], unless the agent is far behind with its reading. The channel then fails at once.
    pub fn open_unless_backlogged(&self, request: Request) -> Channel {
        if self.connection.state().unsent.len() < 2 * MAX_BACKLOG || !self.is_connected() {
            return self.open(request);
        }
        let message = "the sandbox is not keeping up with its requests; retry shortly".into();
        let (sender, events) = mpsc::unbounded_channel();
        let event = ChannelEvent::Reply(Reply::Failed { message, kind: FailureKind::Busy });
        let _ = sender.send(Received { event, cost: 0 });
        // No channel that the agent knows has the id 0, and without credit nothing is ever sent on this one.
        let credit = Arc::new(Semaphore::new(0));
        credit.close();
        Channel {
            input: ChannelInput { id: 0, connection: Arc::clone(&self.connection), credit },
            events,
            consumed: 0,
        }
    }

    /// Sends `request` on a new channel. Requests reach the agent in the order that they are opened in.
    pub fn open(&self, request: Request) -> Channel {
        let (sender, events) = mpsc::unbounded_channel();
        let credit = Arc::new(Semaphore::new(WINDOW_BYTES));
        let mut state = self.connection.state();
        state.last_id += 1;
        let id = state.last_id;
        if state.broken.is_none() {
            state
                .channels
                .insert(id, ChannelState { events: sender, credit: Arc::clone(&credit), unread: 0 });
        } else {
            credit.close();
        }
        drop(state);
        self.connection.send(id, &Frame::Message(request));
        Channel {
            input: ChannelInput { id, connection: Arc::clone(&self.connection), credit },
            events,
            consumed: 0,
        }
    }
}

impl Drop for AgentClient {
    fn drop(&mut self) {
        self.task.abort();
        self.connection.end(&anyhow!("the connection was closed"));
    }
}

impl Connection {
    fn state(&self) -> MutexGuard<'_, ConnectionState> {
        lock(&self.state)
    }

    fn is_connected(&self) -> bool {
        self.state().broken.is_none()
    }

    fn send(&self, id: u32, frame: &Frame<Request>) {
        let mut state = self.state();
        if state.broken.is_none() {
            frame.encode(id, &mut state.unsent);
            if matches!(frame, Frame::Message(Request::LongLived(LongLivedRequest::PrepareSnapshot))) {
                state.bytes_until_park = Some(state.unsent.len());
            }
            self.wake_writer.notify_one();
        }
    }

    fn end(&self, why: &anyhow::Error) {
        let mut state = self.state();
        state
            .broken
            .get_or_insert_with(|| FlatError::new(why).map_message(|text| last_lines(text.as_bytes(), 1)));
        for (_, channel) in state.channels.drain() {
            channel.credit.close();
        }
        self.ended.notify_waiters();
        self.drained.notify_waiters();
    }

    /// Waits until more data may be queued.
    async fn wait_for_room(&self) {
        let is_full = || {
            let state = self.state();
            state.is_long_lived && state.broken.is_none() && state.unsent.len() >= MAX_BACKLOG
        };
        loop {
            let drained = self.drained.notified();
            if !is_full() {
                return;
            }
            drained.await;
        }
    }

    fn broken(&self) -> anyhow::Error {
        match self.state().broken.clone() {
            Some(cause) => cause.map_message(|cause| format!("lost the sandbox's agent: {cause}")).into(),
            None => anyhow!("lost the sandbox's agent: the channel is closed"),
        }
    }

    async fn write(&self, mut writer: impl AsyncWrite + Unpin) -> Result<Infallible> {
        loop {
            let batch = self.state().take_batch();
            self.drained.notify_waiters();
            writer.write_all(&batch).await?;
            self.wake_writer.notified().await;
        }
    }

    async fn read(&self, mut reader: impl AsyncRead + Unpin) -> Result<Infallible> {
        let mut decoder = FrameDecoder::new(CHUNK_BYTES);
        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        loop {
            bytes.clear();
            ensure!(reader.read_buf(&mut bytes).await? > 0, "it hung up");
            decoder.push(&bytes);
            while let Some((id, frame, length)) = decoder.pop()? {
                self.state().deliver(id, frame, window_cost(length))?;
            }
        }
    }
}

impl ConnectionState {
    fn take_batch(&mut self) -> Vec<u8> {
        match &mut self.bytes_until_park {
            Some(length) => self.unsent.drain(..std::mem::take(length)).collect(),
            None => std::mem::take(&mut self.unsent),
        }
    }

    fn deliver(&mut self, id: u32, frame: Frame<Reply>, cost: usize) -> Result<()> {
        ensure!(self.unsent.len() < MAX_UNSENT, "it has stopped reading");
        ensure!(id <= self.last_id, "it used a channel that was never opened");
        let Some(channel) = self.channels.get_mut(&id) else {
            // Frames may cross a close.
            self.stray_budget =
                self.stray_budget.checked_sub(cost).context("it went on sending to closed channels")?;
            return Ok(());
        };
        let event = match frame {
            Frame::Message(reply) => ChannelEvent::Reply(reply),
            Frame::Data(stream, bytes) => ChannelEvent::Data(stream, bytes),
            Frame::Credit(0) => bail!("it granted nothing"),
            Frame::Credit(amount) => {
                ensure!(
                    channel.credit.available_permits() + amount as usize <= WINDOW_BYTES,
                    "it granted too much"
                );
                channel.credit.add_permits(amount as usize);
                return Ok(());
            }
            Frame::End | Frame::Close => bail!("it sent a frame that only the host may"),
        };
        channel.unread += cost;
        ensure!(channel.unread <= MAX_UNREAD, "it overran a window");
        // The channel's owner may be dropping it.
        let _ = channel.events.send(Received { event, cost });
        Ok(())
    }
}

impl Channel {
    /// Returns the half of the channel that sends data.
    pub fn input(&self) -> ChannelInput {
        self.input.clone()
    }

    /// Returns the agent's next event. A failure that the agent reports is an `AgentError`. Cancelling this loses
    /// nothing.
    pub async fn next(&mut self) -> Result<ChannelEvent> {
        let ChannelInput { id, connection, .. } = &self.input;
        let Received { event, cost } = self.events.recv().await.ok_or_else(|| connection.broken())?;
        self.consumed += cost;
        if self.consumed >= WINDOW_BYTES / 4 {
            let amount = std::mem::take(&mut self.consumed);
            connection.state().channels.entry(*id).and_modify(|channel| channel.unread -= amount);
            connection.send(*id, &Frame::Credit(u32::try_from(amount)?));
        }
        match event {
            ChannelEvent::Reply(Reply::Failed { message, kind }) => {
                let mut message = last_lines(message.as_bytes(), 3);
                // Every other kind of failure says what went wrong, and its cure is not the operator's.
                if kind == FailureKind::Sandbox {
                    message = with_cure(&FlatError::from_other_process(message).into());
                }
                Err(AgentError { message, blame: kind }.into())
            }
            event => Ok(event),
        }
    }

    /// Sends a file's content. An error from the agent ends the wait for its window.
    pub async fn send(&mut self, content: &[u8]) -> Result<()> {
        let input = self.input();
        tokio::select! {
            biased;
            sent = input.send(content) => sent,
            answer = self.next() => Err(answer.err().unwrap_or_else(|| anyhow!("the agent answered out of turn"))),
        }
    }

    /// Fails unless the agent's next event is the reply `wanted`.
    pub async fn expect(&mut self, wanted: &Reply) -> Result<()> {
        match self.next().await? {
            ChannelEvent::Reply(reply) if reply == *wanted => Ok(()),
            _ => bail!("the agent did not answer with {wanted:?}"),
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let ChannelInput { id, connection, credit } = &self.input;
        credit.close();
        let mut state = connection.state();
        if state.channels.remove(id).is_some() {
            state.stray_budget = state.stray_budget.saturating_add(2 * MAX_UNREAD);
            // The close goes out with the next frame: waking the guest for it alone would be a waste.
            Frame::<Request>::Close.encode(*id, &mut state.unsent);
            if state.is_long_lived {
                connection.wake_writer.notify_one();
            }
        }
    }
}

impl ChannelInput {
    /// Sends data, waiting while the agent's window is full.
    pub async fn send(&self, bytes: &[u8]) -> Result<()> {
        for chunk in bytes.chunks(CHUNK_BYTES) {
            let permits = self.credit.acquire_many(u32::try_from(window_cost(chunk.len()))?).await;
            let permits = permits.map_err(|_| self.connection.broken())?;
            self.connection.wait_for_room().await;
            permits.forget();
            self.connection.send(self.id, &Frame::Data(Stream::Main, chunk.to_vec()));
        }
        Ok(())
    }

    /// Tells the agent that there is no more data.
    pub fn end(self) {
        if !self.credit.is_closed() {
            self.connection.send(self.id, &Frame::End);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the error that ends the first channel, after a scripted agent has sent these frames.
    async fn last_error(frames: &[(u32, Frame<Reply>)]) -> String {
        let (connection, mut theirs) = UnixStream::pair().unwrap();
        let agent = AgentClient::new(connection);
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
        assert!(last_error(&vec![data(CHUNK_BYTES); 4]).await.ends_with("it hung up"));
    }

    #[tokio::test]
    async fn an_agent_that_ignores_its_window_is_dropped() {
        assert!(last_error(&vec![data(CHUNK_BYTES); 8]).await.ends_with("it overran a window"));
    }

    #[tokio::test]
    async fn a_flood_of_empty_frames_overruns_the_window_too() {
        assert!(last_error(&vec![data(0); 10_000]).await.ends_with("it overran a window"));
    }

    #[tokio::test]
    async fn an_oversized_frame_ends_the_connection() {
        assert!(last_error(&[data(CHUNK_BYTES + 1)]).await.contains("exceeds the limit"));
    }

    #[tokio::test]
    async fn callers_cannot_grow_the_backlog_of_a_long_lived_agent_that_does_not_read() {
        let (connection, _theirs) = UnixStream::pair().unwrap();
        let agent = AgentClient::new(connection);
        agent.make_long_lived();
        let open = || agent.handle().open_unless_backlogged(Request::Hello);
        for _ in 0..100 {
            let channel = open();
            let content = vec![0; WINDOW_BYTES / 2];
            let _ = tokio::time::timeout(Duration::ZERO, channel.input().send(&content)).await;
        }
        (0..200_000).for_each(|_| drop(open()));
        assert!(agent.connection.state().unsent.len() < 2 * MAX_BACKLOG + 1024);
        let error = open().next().await.unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(AgentError { blame: FailureKind::Busy, .. })));
    }

    #[tokio::test]
    async fn unearned_credit_ends_the_connection() {
        assert!(last_error(&[(1, Frame::Credit(1))]).await.ends_with("it granted too much"));
    }
}
