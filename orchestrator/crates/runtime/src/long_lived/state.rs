//! The states of a long-lived sandbox, and the plain function that moves it between them.
//!
//! ```text
//!                     create, fork
//!                          │            Pause, or TimedOut
//!                          ▼            if it pauses then   ┌────────────────┐ PauseBegan ┌─────────┐
//! ┌─────────────┐     ┌─────────┐──────────────────────────▶│ PreparingPause │───────────▶│ Pausing │
//! │Checkpointing│◀───▶│         │◀────── PauseFailed ───────┴────────────────┴────────────┴────┬────┘
//! └─────────────┘     │         │                                                              ▼
//!                     │ Running │ Resumed ┌──────────┐   Connect   ┌─────────────────────────────┐
//!                     │         │◀────────│ Resuming │◀────────────│ Frozen ──Unload───▶ Stored  │
//!                     │         │         └──────────┘             └─────────────────────────────┘
//!                     │         │ Evict   ┌──────────┐               ▲ Pause, TimedOut         │
//!                     │         │────────▶│ Evicting │────────────▶┌─┴───────────────────────┐ │
//!                     │         │ Resumed ├──────────┤ Wake,       │ Evicted ───▶ Suspended  │ │
//!                     │         │◀────────│  Waking  │◀─Connect────│        Release          │ │
//!                     └────┬────┘         └──────────┘             └─┬───────────────────────┘ │
//!    Kill, Stop, TimedOut, ▼                                         │ Kill, TimedOut          │ Kill,
//!    AgentLost        ┌─────────┐◀───────────────────────────────────┘                         ▼ RetentionEnded
//!                     │ Ending  │────── Deleted ─────▶ Gone ◀────── Deleted ──────────────┌──────────┐
//!                     └─────────┘                                                         │ Deleting │
//!                                                                                         └──────────┘
//! ```
//!
//! A sandbox rests in `Running`, `Frozen`, `Stored`, `Evicted` or `Suspended`, and only there does its driver take a
//! request or look at its timers. Each other state lasts for one [`Action`], whose result is the next [`Event`]. So
//! requests act as if they had come one after another, and a caller who hangs up cannot leave a change half made.
//!
//! - **The stored copy** outlives a resume. Only a newer copy, a kill, a timeout that kills, or the end of the retention
//!   removes it.
//! - **Pausing.** `PreparingPause` checks quotas and disk space while the sandbox still serves calls. `Pausing` writes
//!   the checkpoint. If the backend cannot write memory that was to be kept, the instance stays in memory, `Frozen`,
//!   beside its stored files. It is dropped when its place or its memory is needed, or after the maximum lifetime.
//! - **A failed pause** leaves the sandbox running. After a timeout, the pause is tried again each minute until the
//!   maximum lifetime ends.
//! - **Evicting** stores a sandbox for the server's own reasons. Its owner still sees it as running, and any call wakes
//!   it. While it is `Evicted` it belongs to this server, and its time runs. A stopping server releases it: it is then
//!   `Suspended`, and its time stands still until some server wakes it.
//! - **An instance that is lost or cannot be stored** is given up, in `Ending`. The sandbox goes back to its stored copy,
//!   paused or evicted as that copy was, and is gone only if it has none.
//! - **An action on the stored copy** ends in `Settled`, which names the state that matches what now exists. That covers
//!   its failure, and whatever another server on this home has done to the copy.

use std::time::Duration;

use flashpan_backend::Keep;

use super::interpreter_context::InterpreterContext;
use super::plan::EgressRules;

/// How long a sandbox runs on after a pause at its timeout has failed, which a full disk may cause.
pub const PAUSE_RETRY: Duration = Duration::from_secs(60);

/// A `ReportedState` is a long-lived sandbox's state as callers see it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReportedState {
    Running,
    Paused,
    Gone,
}

/// A `LifecycleState` is one of the states in the module's diagram.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LifecycleState {
    Running,
    Checkpointing,
    PreparingPause(PauseCause),
    Pausing(PauseCause),
    /// It is stored, and its suspended instance is still in memory.
    Frozen,
    /// It is paused, and has no instance.
    Stored,
    Resuming,
    /// Its paused copy is being deleted.
    Deleting,
    Evicting,
    /// This server has stored it unasked, and keeps its time.
    Evicted,
    /// A server has stored it unasked and let go of it. Its time stands still.
    Suspended,
    Waking,
    /// It was not paused, and its instance or its stored copy is being disposed of.
    Ending,
    Gone,
}

/// A `PauseCause` says why a sandbox is being paused, which decides what follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PauseCause {
    Request,
    Timeout,
}

/// An `EndReason` says why a sandbox, or its instance, ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EndReason {
    Killed,
    TimedOut,
    RetentionEnded,
    Lost,
    Shutdown,
    KeyRevoked,
    HostMemory,
}

/// A `CheckpointRequest` asks for a checkpoint of a sandbox that then runs on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CheckpointRequest {
    /// `None` keeps as much as the backend can.
    pub keep: Option<Keep>,
    pub purpose: CheckpointPurpose,
}

/// A `CheckpointPurpose` says what a checkpoint will be used for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CheckpointPurpose {
    Fork,
    Snapshot,
}

/// An `Amendment` is a change to a sandbox's record that leaves its state as it is.
#[derive(Debug, Clone)]
pub enum Amendment {
    /// Sets the seconds for which the sandbox is kept once paused.
    Retention(Option<u32>),
    Network(EgressRules),
    AddContext(InterpreterContext),
    RemoveContext(String),
}

/// An `Event` is a caller's request, something that the driver has noticed, or the result of an [`Action`].
#[derive(Debug, Clone)]
pub enum Event {
    // Requests.
    /// Resumes the sandbox if it is paused, and gives it at least `timeout`.
    Connect {
        timeout: Duration,
        keep: Keep,
    },
    SetTimeout(Duration),
    Pause(Keep),
    /// Pauses a sandbox that the server has just evicted, even one that its owner could not pause.
    ForcePause(Keep),
    Checkpoint(CheckpointRequest),
    Amend(Amendment),
    Kill,
    /// Gives an instance to a sandbox that is reported as running and has none.
    Wake,
    /// Frees the sandbox's instance, after storing it if it is running.
    Evict {
        reason: EndReason,
        keep: Keep,
    },
    /// Frees the sandbox's instance if that is frozen.
    Unload,
    /// Leaves an evicted sandbox to the next server.
    Release,
    /// A private server is exiting, and ends the sandbox unless it is paused.
    Stop,

    // What is noticed.
    TimedOut {
        auto_pause: Option<Keep>,
    },
    RetentionEnded,
    AgentLost,
    /// Another server on this home has killed the sandbox.
    StoredCopyGone,
    /// Another server on this home may have changed the stored copy. The driver reads it again, with no transition.
    StoredCopyChanged,

    // Results.
    PauseBegan,
    /// `has_time_left` says that the maximum lifetime has not ended.
    PauseFailed {
        has_time_left: bool,
    },
    /// The instance runs on.
    Continued,
    Resumed,
    /// The sandbox has a stored copy and no running instance, and rests in this state.
    Settled(LifecycleState),
    /// The instance must go, though it could not be stored or its copy could not be deleted.
    Abandoned(EndReason),
    /// The sandbox has no stored copy, or has none any more.
    Deleted(EndReason),
}

/// An `Action` is the work that the driver must do after a transition.
#[derive(Debug, Clone)]
pub enum Action {
    /// Makes the sandbox time out after this long.
    SetTimeout(Duration),
    /// Makes the sandbox time out after this long, unless it has longer already.
    ExtendTimeout(Duration),
    Pause {
        keep: Keep,
        cause: PauseCause,
    },
    /// Makes a paused sandbox of one that is stored already.
    PauseStored {
        keep: Keep,
        is_forced: bool,
    },
    /// Starts or thaws the instance. Without a `timeout`, a paused sandbox stays paused.
    Resume {
        timeout: Option<Duration>,
        keep: Keep,
    },
    Evict {
        reason: EndReason,
        keep: Keep,
    },
    Checkpoint(CheckpointRequest),
    /// Changes the record, the instance and any stored copy of a running sandbox.
    AmendRunning(Amendment),
    /// Changes the record and the stored copy of a sandbox that has no running instance.
    AmendStored(Amendment),
    /// Sets the timeout of a sandbox that is evicted or suspended.
    SetStoredTimeout(Duration),
    /// Deletes the stored copy, if there is one.
    Delete(EndReason),
    /// Deletes the stored copy, unless another server has extended its retention.
    DeleteIfExpired,
    /// Drops the frozen instance, if there is one, and leaves the stored copy to any server.
    Release,
    /// Drops the instance and goes back to the stored copy, if there is one.
    GiveUp(EndReason),
    /// Writes the shares back, destroys the instance, and records the end.
    Destroy(EndReason),
}

/// A `Transition` is the state that an event leads to, and the work to do there.
#[derive(Debug, Clone)]
pub struct Transition {
    pub next: LifecycleState,
    pub action: Option<Action>,
}

/// A `WrongState` says why a request is refused. The state does not change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WrongState {
    Paused,
    /// It has been evicted since the caller woke it.
    Evicted,
    Gone,
}

impl EndReason {
    /// Returns the name of the event in the audit log.
    pub fn audit_event(self) -> &'static str {
        match self {
            EndReason::Killed => "kill",
            EndReason::TimedOut => "timeout",
            EndReason::RetentionEnded => "expire",
            EndReason::Lost | EndReason::HostMemory => "lost",
            EndReason::Shutdown => "shutdown",
            EndReason::KeyRevoked => "revoke",
        }
    }
}

impl LifecycleState {
    /// Returns the state as callers see it.
    pub fn reported(self) -> ReportedState {
        use LifecycleState::*;
        match self {
            Running | Checkpointing | PreparingPause(_) => ReportedState::Running,
            Evicting | Evicted | Suspended | Waking | Ending => ReportedState::Running,
            Pausing(_) | Frozen | Stored | Resuming | Deleting => ReportedState::Paused,
            Gone => ReportedState::Gone,
        }
    }

    /// Returns whether the sandbox has an instance that takes calls.
    pub fn takes_calls(self) -> bool {
        use LifecycleState::*;
        matches!(self, Running | Checkpointing | PreparingPause(_))
    }
}

/// Returns what `event` does to a sandbox in `state`. An event that means nothing in that state changes nothing.
pub fn transition(state: LifecycleState, event: Event) -> Result<Transition, WrongState> {
    use LifecycleState::*;
    let enter = |next| Transition { next, action: None };
    let perform = |next, action| Transition { next, action: Some(action) };
    let pause = |keep, cause| perform(PreparingPause(cause), Action::Pause { keep, cause });
    let end = |reason| perform(Ending, Action::Delete(reason));
    let give_up = |reason| perform(Ending, Action::GiveUp(reason));

    Ok(match (state, event) {
        (Gone, _) => return Err(WrongState::Gone),

        (Running, Event::Connect { timeout, .. }) => perform(Running, Action::ExtendTimeout(timeout)),
        (Running, Event::SetTimeout(timeout)) => perform(Running, Action::SetTimeout(timeout)),
        (Running, Event::Amend(amendment)) => perform(Running, Action::AmendRunning(amendment)),
        (Running, Event::Checkpoint(request)) => perform(Checkpointing, Action::Checkpoint(request)),
        (Running, Event::Pause(keep) | Event::ForcePause(keep)) => pause(keep, PauseCause::Request),
        (Running, Event::TimedOut { auto_pause: Some(keep) }) => pause(keep, PauseCause::Timeout),
        (Running, Event::Evict { reason, keep }) => perform(Evicting, Action::Evict { reason, keep }),
        (Running | Evicted, Event::TimedOut { auto_pause: None }) => end(EndReason::TimedOut),
        (Running | Evicted, Event::Stop) => end(EndReason::Shutdown),
        (Running | Evicted | Suspended, Event::Kill) => end(EndReason::Killed),
        (Running | Checkpointing | Pausing(_), Event::AgentLost) => give_up(EndReason::Lost),
        (Evicting | Ending, Event::Abandoned(reason)) => give_up(reason),
        (Checkpointing | Ending, Event::Continued) | (Resuming | Waking, Event::Resumed) => enter(Running),

        (PreparingPause(cause), Event::PauseBegan) => enter(Pausing(cause)),
        (PreparingPause(cause) | Pausing(cause), Event::PauseFailed { has_time_left }) => match cause {
            PauseCause::Request => enter(Running),
            // Its owner wanted it kept, so it runs on for as long as any sandbox may.
            PauseCause::Timeout if has_time_left => perform(Running, Action::SetTimeout(PAUSE_RETRY)),
            PauseCause::Timeout => give_up(EndReason::TimedOut),
        },

        (Frozen | Stored, Event::Connect { timeout, keep }) => {
            perform(Resuming, Action::Resume { timeout: Some(timeout), keep })
        }
        (Frozen | Stored, Event::Kill) => perform(Deleting, Action::Delete(EndReason::Killed)),
        (Frozen | Stored, Event::RetentionEnded) => perform(Deleting, Action::DeleteIfExpired),
        (Frozen | Stored, Event::SetTimeout(_) | Event::Checkpoint(_)) => return Err(WrongState::Paused),
        (Frozen, Event::Unload | Event::Evict { .. } | Event::Release | Event::Stop | Event::AgentLost) => {
            perform(Stored, Action::Release)
        }

        (Evicted | Suspended, Event::Connect { timeout, keep }) => {
            perform(Waking, Action::Resume { timeout: Some(timeout), keep })
        }
        (Evicted | Suspended, Event::Wake) => {
            perform(Waking, Action::Resume { timeout: None, keep: Keep::FilesAndMemory })
        }
        (Evicted | Suspended, Event::Pause(keep)) => {
            perform(state, Action::PauseStored { keep, is_forced: false })
        }
        // A refusal at the timeout would be repeated for ever.
        (Evicted | Suspended, Event::ForcePause(keep))
        | (Evicted, Event::TimedOut { auto_pause: Some(keep) }) => {
            perform(state, Action::PauseStored { keep, is_forced: true })
        }
        (Evicted | Suspended, Event::SetTimeout(timeout)) => {
            perform(state, Action::SetStoredTimeout(timeout))
        }
        (Evicted | Suspended, Event::Checkpoint(_)) => return Err(WrongState::Evicted),
        (Evicted, Event::Release) => perform(Suspended, Action::Release),

        (Frozen | Stored | Evicted | Suspended, Event::Amend(amendment)) => {
            perform(state, Action::AmendStored(amendment))
        }
        (Stored | Suspended | Deleting, Event::StoredCopyGone) => perform(Gone, Action::Release),
        (Ending | Deleting, Event::Deleted(reason)) => perform(Gone, Action::Destroy(reason)),
        (_, Event::Settled(next)) => enter(next),
        (state, _) => enter(state),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::LifecycleState::*;
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);
    const KEEP: Keep = Keep::FilesAndMemory;
    const FORK: CheckpointRequest = CheckpointRequest { keep: None, purpose: CheckpointPurpose::Fork };

    fn after(state: LifecycleState, event: Event) -> (LifecycleState, Option<Action>) {
        let Transition { next, action } = transition(state, event).unwrap();
        (next, action)
    }

    #[test]
    fn a_timeout_ends_a_sandbox_that_does_not_pause() {
        let result = after(Running, Event::TimedOut { auto_pause: None });
        assert!(matches!(result, (Ending, Some(Action::Delete(EndReason::TimedOut)))));
    }

    #[test]
    fn a_sandbox_is_reported_as_running_until_its_pause_has_passed_its_checks() {
        let (preparing, _) = after(Running, Event::Pause(KEEP));
        let (pausing, _) = after(preparing, Event::PauseBegan);
        assert_eq!(
            [preparing.reported(), pausing.reported()],
            [ReportedState::Running, ReportedState::Paused]
        );
    }

    #[test]
    fn a_failed_pause_at_the_timeout_is_retried_while_the_lifetime_lasts() {
        let state = Pausing(PauseCause::Timeout);
        let early = after(state, Event::PauseFailed { has_time_left: true });
        let late = after(state, Event::PauseFailed { has_time_left: false });
        assert!(matches!(early, (Running, Some(Action::SetTimeout(PAUSE_RETRY)))));
        assert!(matches!(late, (Ending, Some(Action::GiveUp(EndReason::TimedOut)))));
    }

    #[test]
    fn pausing_a_paused_sandbox_does_nothing() {
        assert!(matches!(after(Frozen, Event::Pause(KEEP)), (Frozen, None)));
    }

    #[test]
    fn a_paused_sandbox_has_no_timeout_to_set() {
        assert_eq!(transition(Stored, Event::SetTimeout(MINUTE)).unwrap_err(), WrongState::Paused);
    }

    #[test]
    fn a_frozen_sandbox_that_loses_its_agent_keeps_its_stored_copy() {
        assert!(matches!(after(Frozen, Event::AgentLost), (Stored, Some(Action::Release))));
    }

    #[test]
    fn a_late_report_that_the_stored_copy_is_gone_does_not_end_a_running_sandbox() {
        assert!(matches!(after(Running, Event::StoredCopyGone), (Running, None)));
    }

    /// A `DriverModel` plays the driver, with no sandbox. It tracks what exists, and each action goes as a number says.
    #[derive(Debug)]
    struct DriverModel {
        state: LifecycleState,
        has_instance: bool,
        /// The state that the stored copy would rest in, if there is a copy.
        copy: Option<LifecycleState>,
        ends_recorded: u32,
    }

    impl DriverModel {
        fn drive(&mut self, event: Event, luck: u8) {
            let mut next = Some(event);
            while let Some(event) = next.take()
                && let Some(action) = self.apply(event)
            {
                next = self.perform(action, luck);
            }
        }

        fn apply(&mut self, event: Event) -> Option<Action> {
            let transition = transition(self.state, event).ok()?;
            self.state = transition.next;
            transition.action
        }

        fn settled(&self) -> Option<Event> {
            self.copy.map(|state| Event::Settled(if self.has_instance { Frozen } else { state }))
        }

        fn store(&mut self, copy: LifecycleState, is_frozen: bool) -> Option<Event> {
            self.copy = Some(copy);
            self.has_instance = is_frozen;
            self.settled()
        }

        fn perform(&mut self, action: Action, luck: u8) -> Option<Event> {
            let coin = luck >= 128;
            match (action, luck % 5) {
                (Action::Pause { .. }, 0) => Some(Event::PauseFailed { has_time_left: coin }),
                (Action::Pause { .. }, outcome) => {
                    self.apply(Event::PauseBegan);
                    match outcome {
                        1 => Some(Event::PauseFailed { has_time_left: coin }),
                        2 => Some(Event::AgentLost),
                        _ => self.store(Stored, coin),
                    }
                }
                (Action::Evict { reason, .. }, 0) => Some(Event::Abandoned(reason)),
                (Action::Evict { .. }, _) => self.store(Evicted, false),
                (Action::Checkpoint(_), 0) => Some(Event::AgentLost),
                (Action::Checkpoint(_), _) => Some(Event::Continued),
                (Action::Delete(reason), 0) if self.state == Ending && self.has_instance => {
                    Some(if coin { Event::Continued } else { Event::Abandoned(reason) })
                }
                (
                    Action::Resume { .. }
                    | Action::Delete(_)
                    | Action::DeleteIfExpired
                    | Action::PauseStored { .. },
                    0,
                ) => self.settled(),
                (Action::PauseStored { .. }, _) => self.store(Stored, false),
                (Action::Resume { .. }, _) => {
                    self.copy = self.copy.map(|copy| if copy == Stored { Stored } else { Evicted });
                    self.has_instance = true;
                    Some(Event::Resumed)
                }
                (Action::Delete(_) | Action::DeleteIfExpired, _) => {
                    self.copy = None;
                    Some(Event::Deleted(EndReason::Killed))
                }
                (Action::GiveUp(reason), _) => {
                    self.has_instance = false;
                    self.settled().or(Some(Event::Deleted(reason)))
                }
                (Action::Release, _) => self.store(self.state, false),
                (Action::Destroy(_), _) => {
                    self.has_instance = false;
                    self.ends_recorded += 1;
                    None
                }
                _ => None,
            }
        }
    }

    fn outside_event() -> impl Strategy<Value = Event> {
        let rare = vec![
            Event::Kill,
            Event::Stop,
            Event::TimedOut { auto_pause: None },
            Event::RetentionEnded,
            Event::AgentLost,
        ];
        let usual = vec![
            Event::Connect { timeout: MINUTE, keep: KEEP },
            Event::SetTimeout(MINUTE),
            Event::Pause(KEEP),
            Event::ForcePause(KEEP),
            Event::Checkpoint(FORK),
            Event::Amend(Amendment::Retention(None)),
            Event::TimedOut { auto_pause: Some(KEEP) },
            Event::Evict { reason: EndReason::Shutdown, keep: KEEP },
            Event::Wake,
            Event::Unload,
            Event::Release,
        ];
        prop_oneof![5 => prop::sample::select(usual), 1 => prop::sample::select(rare)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_history_rests_in_a_state_that_matches_what_exists(
            history in prop::collection::vec((outside_event(), any::<u8>()), 0..30),
        ) {
            let mut model = DriverModel { state: Running, has_instance: true, copy: None, ends_recorded: 0 };
            for (event, luck) in history {
                let is_eviction = matches!(event, Event::Evict { .. });
                let may_delete = matches!(
                    event,
                    Event::Kill | Event::RetentionEnded | Event::Stop | Event::TimedOut { auto_pause: None }
                );
                let had_copy = model.copy.is_some();
                model.drive(event, luck);

                let is_consistent = match model.state {
                    Running => model.has_instance,
                    Frozen => model.has_instance && model.copy == Some(Stored),
                    Stored | Evicted | Suspended => !model.has_instance && model.copy == Some(model.state),
                    Gone => !model.has_instance && model.copy.is_none(),
                    _ => false,
                };
                prop_assert!(is_consistent, "{model:?}");
                prop_assert_eq!(model.ends_recorded, u32::from(model.state == Gone));
                prop_assert!(!is_eviction || !model.has_instance);
                prop_assert!(!had_copy || model.copy.is_some() || may_delete);
            }
        }
    }
}
