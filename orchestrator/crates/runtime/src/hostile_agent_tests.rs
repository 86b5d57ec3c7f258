//! Runs against a scripted agent that breaks the protocol. The clock is paused, so no test waits.

use std::time::Duration;

use flashpan_backend::agent::AgentClient;
use flashpan_backend::{Sandbox, Stdin};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{
    CHUNK_BYTES, ExitReason, ExitReport, Frame, FrameDecoder, Reply, Request, Restrictions, Stream,
    WorkspacePath,
};
use flashpan_types::Status;
use flashpan_types::language;
use flashpan_types::policy::{Limits, Policy, RunSpec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};

use crate::run::compile_and_run;

const TIMEOUT: Duration = Duration::from_secs(2);
const OUTPUT_BYTES: usize = 100_000;

/// The channels that a run opens, in order.
const WRITE: u32 = 1;
const RUN: u32 = 2;
const COLLECT: u32 = 3;

#[derive(Debug, Clone)]
enum AgentStep {
    Send(u32, Frame<Reply>),
    Raw(Vec<u8>),
    /// Sends the frame a hundred times a second, for ever.
    Repeat(u32, Frame<Reply>),
    /// Waits until the host has opened this channel.
    Await(u32),
}

#[derive(Debug)]
struct RunReport {
    ended: Result<Status, String>,
    output: usize,
    stderr: Vec<u8>,
    took: Duration,
}

fn reply(channel: u32, reply: Reply) -> AgentStep {
    AgentStep::Send(channel, Frame::Message(reply))
}

fn data(length: usize) -> Frame<Reply> {
    Frame::Data(Stream::Main, vec![b'x'; length])
}

fn exited() -> Reply {
    Reply::Exited(ExitReport { reason: ExitReason::Code(0), ..ExitReport::killed(Duration::MAX) })
}

fn file() -> Reply {
    Reply::File { path: WorkspacePath::new("a").unwrap() }
}

fn started(then: impl IntoIterator<Item = AgentStep>) -> Vec<AgentStep> {
    [AgentStep::Await(RUN), reply(WRITE, Reply::Done), reply(RUN, Reply::Started)]
        .into_iter()
        .chain(then)
        .collect()
}

fn collecting(then: impl IntoIterator<Item = AgentStep>) -> Vec<AgentStep> {
    started([reply(RUN, exited()), AgentStep::Await(COLLECT)].into_iter().chain(then))
}

/// Plays the agent's part. The socket stays connected when the script has ended.
async fn play(socket: &mut UnixStream, script: Vec<AgentStep>) -> anyhow::Result<()> {
    let mut decoder = FrameDecoder::new(usize::MAX);
    let mut opened = 0;
    let encoded = |channel, frame: Frame<Reply>| {
        let mut bytes = Vec::new();
        frame.encode(channel, &mut bytes);
        bytes
    };
    for step in script {
        match step {
            AgentStep::Send(channel, frame) => socket.write_all(&encoded(channel, frame)).await?,
            AgentStep::Raw(bytes) => socket.write_all(&bytes).await?,
            AgentStep::Repeat(channel, frame) => {
                let bytes = encoded(channel, frame);
                loop {
                    socket.write_all(&bytes).await?;
                    sleep(Duration::from_millis(10)).await;
                }
            }
            AgentStep::Await(channel) => {
                while opened < channel {
                    let mut bytes = Vec::with_capacity(CHUNK_BYTES);
                    anyhow::ensure!(socket.read_buf(&mut bytes).await? > 0, "the host hung up");
                    decoder.push(&bytes);
                    while let Some((id, ..)) = decoder.pop::<Request>()? {
                        opened = opened.max(id);
                    }
                }
            }
        }
    }
    Ok(())
}

fn run_against(script: Vec<AgentStep>, code_bytes: usize) -> RunReport {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let _agent = tokio::spawn(async move { (play(&mut theirs, script).await, theirs) });
        let limits = Limits { timeout: TIMEOUT, output_bytes: OUTPUT_BYTES, ..Limits::default() };
        let spec =
            RunSpec::new(language::python(), vec![b'#'; code_bytes], limits, Policy::default()).unwrap();
        let spec = spec.with_collect_patterns(&["*".into()]).unwrap();
        let sandbox = Sandbox::with_agent(AgentClient::new(ours));
        let began = Instant::now();
        let mut output = 0;
        let mut stderr = Vec::new();
        let ended =
            compile_and_run(&sandbox, &spec, Restrictions::default(), Stdin::EMPTY, &mut |stream, bytes| {
                output += bytes.len();
                if stream == Stream::Stderr {
                    stderr.extend(bytes);
                }
            })
            .await;
        let ended = ended.map(|executed| executed.result.status).map_err(|error| format!("{error:#}"));
        RunReport { ended, output, stderr, took: began.elapsed() }
    })
}

#[test]
fn the_scripted_agent_is_believed_while_it_keeps_to_the_protocol() {
    let rest = [
        reply(RUN, exited()),
        AgentStep::Await(COLLECT),
        reply(COLLECT, Reply::Collected { truncated: false }),
    ];
    let report = run_against(started([AgentStep::Send(RUN, data(5))].into_iter().chain(rest)), 1);
    assert_eq!((report.ended, report.output), (Ok(Status::Ok), 5));
}

#[test]
fn a_line_that_arrives_after_the_other_streams_flood_is_kept() {
    let line = AgentStep::Send(RUN, Frame::Data(Stream::Stderr, b"before".into()));
    let flood = AgentStep::Send(RUN, data(CHUNK_BYTES));
    let report = run_against(started([flood.clone(), flood, line]), 1);
    assert_eq!((report.output, &report.stderr[..]), (OUTPUT_BYTES, &b"before"[..]));
}

#[test]
fn each_breach_ends_the_run_in_time_with_its_cause() {
    let at_once = Duration::from_secs(1);
    let deadline = TIMEOUT + scaled_timeout(5);
    let oversized = [u32::MAX.to_le_bytes(), RUN.to_le_bytes()].concat();
    for (script, cause, time_limit) in [
        (Vec::new(), "starting the program", scaled_timeout(30)),
        (started([]), "missed the deadline", deadline),
        (started([AgentStep::Raw(vec![9, 0, 0])]), "missed the deadline", deadline),
        (started([AgentStep::Repeat(RUN, data(CHUNK_BYTES))]), "missed the deadline", deadline),
        (started([AgentStep::Repeat(RUN, data(0))]), "missed the deadline", deadline),
        (started([AgentStep::Raw(oversized), AgentStep::Raw(vec![1])]), "exceeds the limit", at_once),
        (started([AgentStep::Raw(vec![1, 0, 0, 0, 2, 0, 0, 0, 0, b'{'])]), "not valid", at_once),
        (started([AgentStep::Raw(vec![0, 0, 0, 0, 2, 0, 0, 0, 77])]), "is unknown", at_once),
        (started([reply(RUN, Reply::Started)]), "out of turn", at_once),
        (started([reply(99, exited())]), "never opened", at_once),
        (started([AgentStep::Repeat(0, data(CHUNK_BYTES))]), "closed channels", at_once),
        (started([AgentStep::Repeat(RUN, Frame::Credit(0))]), "granted nothing", at_once),
        (started([AgentStep::Repeat(WRITE, data(CHUNK_BYTES))]), "overran a window", at_once),
        (started([AgentStep::Send(RUN, Frame::Close)]), "only the host may", at_once),
        (
            vec![AgentStep::Await(RUN), reply(WRITE, Reply::Done), reply(RUN, exited())],
            "did not answer with",
            at_once,
        ),
        (collecting([]), "collecting files", scaled_timeout(60)),
        (collecting([AgentStep::Send(COLLECT, data(1))]), "out of turn", at_once),
        (
            collecting([AgentStep::Repeat(COLLECT, Frame::Message(file()))]),
            "more than it was asked",
            scaled_timeout(60),
        ),
        (
            collecting([reply(COLLECT, file()), AgentStep::Repeat(COLLECT, data(CHUNK_BYTES))]),
            "more than it was asked",
            scaled_timeout(60),
        ),
    ] {
        let RunReport { ended, output, took, .. } = run_against(script, 1);
        assert!(ended.as_ref().is_err_and(|error| error.contains(cause)), "{cause}: {ended:?}");
        assert!(
            output <= OUTPUT_BYTES && took <= time_limit + Duration::from_millis(20),
            "{cause}: {output} bytes, {took:?}"
        );
    }
}

#[test]
fn an_agent_that_never_reads_cannot_hold_a_large_request_for_ever() {
    let RunReport { ended, took, .. } = run_against(Vec::new(), 4 << 20);
    assert!(ended.unwrap_err().contains("sending the files") && took <= scaled_timeout(61));
}

fn step() -> impl Strategy<Value = AgentStep> {
    let replies = vec![Reply::Done, Reply::Started, exited(), file(), Reply::Collected { truncated: true }];
    let frame = prop_oneof![
        3 => prop::sample::select(replies).prop_map(Frame::Message),
        3 => (0..2000usize).prop_map(data),
        1 => (0..200u32).prop_map(Frame::Credit),
    ];
    prop_oneof![
        12 => (RUN..=COLLECT, frame.clone()).prop_map(|(channel, frame)| AgentStep::Send(channel, frame)),
        1 => (0..5u32, frame).prop_map(|(channel, frame)| AgentStep::Repeat(channel, frame)),
        1 => prop::collection::vec(any::<u8>(), 1..12).prop_map(AgentStep::Raw),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_script_outlasts_the_deadlines(steps in prop::collection::vec(step(), 0..12), is_late: bool) {
        let RunReport { output, took, .. } = run_against(if is_late { collecting(steps) } else { started(steps) }, 1);
        prop_assert!(output <= OUTPUT_BYTES && took <= TIMEOUT + scaled_timeout(66));
    }
}
