//! The fake sandbox's agent. It keeps files in memory, and asks the test's script what each program does.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use flashpan_host::lock;
use flashpan_protocol::long_lived::{FileOperation, GuestUsage, LongLivedReply, LongLivedRequest};
use flashpan_protocol::{
    CHUNK_BYTES, ExceededLimit, ExitReason, ExitReport, FailureKind, Frame, FrameDecoder, MAX_REQUEST_BYTES,
    Reply, Request, RunRequest, Stream, VERSION, WINDOW_BYTES, window_cost,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;

use super::guest::{AgentHealth, FakeExit, FakeGuest, FakeProgram, FakeRun};

/// Answers the host on `stream` until the host hangs up or the guest dies.
pub async fn serve(stream: DuplexStream, guest: Arc<FakeGuest>, program: FakeProgram) {
    let (reader, mut writer) = tokio::io::split(stream);
    let (outgoing, mut frames) = mpsc::unbounded_channel::<Vec<u8>>();
    let mut health = guest.health.subscribe();
    let mut agent = FakeAgent {
        guest,
        program,
        outgoing,
        channels: HashMap::new(),
        kills: watch::Sender::default(),
        tasks: JoinSet::new(),
    };
    let write_frames = async {
        while let Some(frame) = frames.recv().await
            && writer.write_all(&frame).await.is_ok()
        {}
    };
    tokio::select! {
        biased;
        _ = health.wait_for(|health| *health != AgentHealth::Answering) => {}
        _ = agent.read_frames(reader) => return,
        () = write_frames => return,
    }
    // A hung agent keeps the stream open.
    let _ = health.wait_for(|health| *health == AgentHealth::Dead).await;
}

struct FakeAgent {
    guest: Arc<FakeGuest>,
    program: FakeProgram,
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    channels: HashMap<u32, OpenChannel>,
    /// It changes each time that the host asks for the program to be killed.
    kills: watch::Sender<()>,
    tasks: JoinSet<Result<()>>,
}

struct OpenChannel {
    replier: Replier,
    /// A request that is carried out when its input has ended.
    waiting: Option<Request>,
    input: Vec<u8>,
}

/// A `Replier` sends frames on one channel, within the host's window.
#[derive(Clone)]
struct Replier {
    id: u32,
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    credit: Arc<Semaphore>,
}

impl Replier {
    fn send(&self, frame: Frame<Reply>) {
        let mut bytes = Vec::new();
        frame.encode(self.id, &mut bytes);
        let _ = self.outgoing.send(bytes);
    }

    fn reply(&self, reply: Reply) {
        self.send(Frame::Message(reply));
    }

    async fn data(&self, stream: Stream, bytes: &[u8]) -> Result<()> {
        for chunk in bytes.chunks(CHUNK_BYTES) {
            self.credit.acquire_many(u32::try_from(window_cost(chunk.len()))?).await?.forget();
            self.send(Frame::Data(stream, chunk.to_vec()));
        }
        Ok(())
    }
}

impl FakeAgent {
    async fn read_frames(&mut self, mut reader: impl AsyncRead + Unpin) -> Result<()> {
        let mut decoder = FrameDecoder::new(MAX_REQUEST_BYTES);
        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        loop {
            bytes.clear();
            ensure!(reader.read_buf(&mut bytes).await? > 0, "the host hung up");
            decoder.push(&bytes);
            while let Some((id, frame, _)) = decoder.pop()? {
                self.receive(id, frame)?;
            }
        }
    }

    fn receive(&mut self, id: u32, frame: Frame<Request>) -> Result<()> {
        match (frame, self.channels.get_mut(&id)) {
            (Frame::Message(request), _) => {
                let credit = Arc::new(Semaphore::new(WINDOW_BYTES));
                let replier = Replier { id, outgoing: self.outgoing.clone(), credit };
                let waiting = self.begin(request, &replier);
                self.channels.insert(id, OpenChannel { replier, waiting, input: Vec::new() });
            }
            (Frame::Data(_, bytes), Some(channel)) => {
                channel.replier.send(Frame::Credit(u32::try_from(window_cost(bytes.len()))?));
                channel.input.extend(bytes);
            }
            (Frame::Credit(amount), Some(channel)) => channel.replier.credit.add_permits(amount as usize),
            (Frame::End, Some(channel)) => {
                if let Some(request) = channel.waiting.take() {
                    let replier = channel.replier.clone();
                    let input = std::mem::take(&mut channel.input);
                    self.finish(request, input, replier);
                }
            }
            (Frame::Close, Some(channel)) => {
                channel.replier.credit.close();
                self.channels.remove(&id);
            }
            (_, None) => {}
        }
        Ok(())
    }

    /// Answers a request, or returns it if it has input to wait for.
    fn begin(&mut self, request: Request, replier: &Replier) -> Option<Request> {
        match request {
            Request::Run(_) => {
                replier.reply(Reply::Started);
                return Some(request);
            }
            Request::Write { .. }
            | Request::WriteShareEntry { .. }
            | Request::LongLived(
                LongLivedRequest::WriteInput { .. }
                | LongLivedRequest::File { operation: FileOperation::Write { .. }, .. },
            ) => {
                return Some(request);
            }
            Request::Hello => replier.reply(Reply::Hello { version: VERSION, since_epoch: None }),
            Request::RunCases(_) => replier.reply(Reply::NeedsCell { reason: "it is a fake".into() }),
            Request::Kill => {
                self.kills.send_replace(());
                replier.reply(Reply::Done);
            }
            Request::NextCell => {
                lock(&self.guest.files).clear();
                replier.reply(Reply::Done);
            }
            Request::Collect(_) | Request::CollectShareChanges { .. } | Request::ExportLayer => {
                replier.reply(Reply::Collected { truncated: false });
            }
            Request::LongLived(LongLivedRequest::Usage) => {
                replier.reply(Reply::LongLived(LongLivedReply::Usage(GuestUsage::default())))
            }
            Request::LongLived(LongLivedRequest::File { path, operation: FileOperation::Read, .. }) => {
                self.read_file(&path, replier)
            }
            Request::LongLived(LongLivedRequest::Spawn(spawn)) => {
                let exit = self.run_program(spawn.argv, Vec::new());
                self.tasks.spawn(report_command(exit, replier.clone()));
            }
            _ => replier.reply(Reply::Done),
        }
        None
    }

    /// Carries out a request whose input has ended.
    fn finish(&mut self, request: Request, input: Vec<u8>, replier: Replier) {
        match request {
            Request::Run(run) => {
                let exit = self.run_program(run.argv.clone(), input);
                self.tasks.spawn(report_run(run, exit, self.kills.subscribe(), replier));
                return;
            }
            Request::Write { path, .. } => {
                lock(&self.guest.files).insert(path.as_str().into(), input);
            }
            Request::LongLived(LongLivedRequest::File { path, .. }) => {
                lock(&self.guest.files).insert(path, input);
            }
            _ => {}
        }
        replier.reply(Reply::Done);
    }

    fn run_program(&self, argv: Vec<String>, stdin: Vec<u8>) -> FakeExit {
        let files = lock(&self.guest.files).clone();
        (self.program)(FakeRun { argv, files, stdin })
    }

    /// Sends a file's content. Unlike the real agent, it sends no entry first.
    fn read_file(&mut self, path: &str, replier: &Replier) {
        let Some(content) = lock(&self.guest.files).get(path).cloned() else {
            return replier.reply(Reply::Failed {
                message: format!("there is no {path}"),
                kind: FailureKind::NotFound,
            });
        };
        let replier = replier.clone();
        self.tasks.spawn(async move {
            replier.data(Stream::Main, &content).await?;
            replier.reply(Reply::Done);
            Ok(())
        });
    }
}

/// Sends a run's output, and then its exit when its time has passed or it is killed.
async fn report_run(
    run: Box<RunRequest>,
    exit: FakeExit,
    mut kills: watch::Receiver<()>,
    replier: Replier,
) -> Result<()> {
    replier.data(Stream::Main, &exit.stdout).await?;
    replier.data(Stream::Stderr, &exit.stderr).await?;
    let wall_time = exit.duration.min(run.timeout);
    let reported = tokio::select! {
        biased;
        _ = kills.changed() => ExitReport::killed(Duration::ZERO),
        () = tokio::time::sleep(wall_time) => {
            if exit.duration > run.timeout {
                ExitReport { exceeded_limit: Some(ExceededLimit::Time), ..ExitReport::killed(wall_time) }
            } else {
                ExitReport { reason: ExitReason::Code(exit.code), ..ExitReport::killed(wall_time) }
            }
        }
    };
    replier.reply(Reply::Exited(reported));
    Ok(())
}

/// Sends the start, the output and the end of a command in a long-lived sandbox.
async fn report_command(exit: FakeExit, replier: Replier) -> Result<()> {
    replier.reply(Reply::LongLived(LongLivedReply::Spawned { pid: replier.id, is_terminal: false }));
    replier.data(Stream::Main, &exit.stdout).await?;
    replier.data(Stream::Stderr, &exit.stderr).await?;
    tokio::time::sleep(exit.duration).await;
    replier.reply(Reply::LongLived(LongLivedReply::Ended {
        reason: ExitReason::Code(exit.code),
        timed_out: false,
    }));
    Ok(())
}
