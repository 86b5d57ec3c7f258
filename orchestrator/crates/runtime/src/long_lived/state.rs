//! The states of a long-lived sandbox, and the plain function that moves it between them.
//!
//! ```text
//!                   create, fork
//!                        │
//!                        ▼       Pause, or TimedOut or Stop
//!                   ┌─────────┐  with `autoPause`    ┌────────────────┐ PauseBegan ┌─────────┐
//!    Checkpoint ┌───│         │─────────────────────▶│ PreparingPause │───────────▶│ Pausing │
//!               ▼   │         │                      └────────────────┘            └─────────┘
//!   ┌─────────────┐ │ Running │◀─────────────────────────────┴──── PauseFailed ──────┘  │
//!   │Checkpointing│ │         │                                                         │ Paused
//!   └─────────────┘ │         │ Resumed ┌──────────┐   Connect   ┌──────────────────────▼──────┐
//!     Continued └──▶│         │◀────────│ Resuming │◀───────────▶│ Frozen ───────────▶ Stored  │
//!                   └─────────┘         └──────────┘ StillPaused │    FreezeEnded, AgentLost   │
//!                        │                                       └─────────────────────────────┘
//!        Kill, TimedOut, │                                  Kill, │      ▲              │
//!        Stop, AgentLost ▼      Deleted ┌──────────┐ RetentionEnded      │ StillPaused  │ Stop,
//!                   ┌─────────┐◀────────│ Deleting │◀─────────────┴──────┘              │ StoredCopyGone
//!                   │  Gone   │         └──────────┘                                    │
//!                   └─────────┘◀────────────────────────────────────────────────────────┘
//! ```
//!
//! A sandbox rests in `Running`, `Frozen` or `Stored`, and only there does its driver take a request or look at its
//! timers. Each other state lasts for one [`Action`], whose result is the next [`Event`]. So requests act as if they had
//! come one after another, and a caller who hangs up cannot leave a change half made.
//!
//! - **Pausing.** `PreparingPause` checks quotas and disk space while the sandbox still serves calls. `Pausing` writes
//!   the checkpoint. If the backend cannot write memory that was to be kept, the instance stays in memory, `Frozen`,
//!   beside its stored files. It is dropped once it has been frozen for the maximum lifetime.
//! - **A failed pause** leaves the sandbox running. After a timeout, the pause is tried again each minute until the
//!   maximum lifetime ends. When the server is stopping, the sandbox is destroyed.
//! - **An instance that cannot run on** after a checkpoint or a failed pause is lost: `Checkpointing` and `Pausing` also
//!   lead to `Gone`, by `AgentLost`.
//! - **A failed resume or deletion** leaves the sandbox paused, though perhaps no longer frozen.
//! - **`Gone`** means gone from this server. After `Stop`, a stored sandbox stays in the home for the next server.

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
    /// It is stored, and has no instance.
    Stored,
    Resuming,
    Deleting,
    Gone,
}

/// A `PauseCause` says why a sandbox is being paused, which decides what follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PauseCause {
    Request,
    Timeout,
    Stop(EndReason),
}

/// An `EndReason` says why a sandbox ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EndReason {
    Killed,
    TimedOut,
    RetentionEnded,
    Lost,
    Shutdown,
    KeyRevoked,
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
    Checkpoint(CheckpointRequest),
    Amend(Amendment),
    Kill,
    /// This server is letting go of the sandbox. With `auto_pause`, a running sandbox is stored first.
    Stop {
        reason: EndReason,
        auto_pause: Option<Keep>,
    },

    // What is noticed.
    TimedOut {
        auto_pause: Option<Keep>,
    },
    RetentionEnded,
    /// The instance has been frozen for the maximum lifetime.
    FreezeEnded,
    AgentLost,
    /// Another server on this home has resumed or killed the sandbox.
    StoredCopyGone,

    // Results.
    PauseBegan,
    Paused {
        is_frozen: bool,
    },
    /// `has_time_left` says that the maximum lifetime has not ended.
    PauseFailed {
        has_time_left: bool,
    },
    /// The instance runs again after its checkpoint.
    Continued,
    Resumed,
    StillPaused {
        is_frozen: bool,
    },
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
    Resume {
        timeout: Duration,
        keep: Keep,
    },
    Checkpoint(CheckpointRequest),
    /// Changes the record and the instance of a running sandbox.
    AmendRunning(Amendment),
    /// Changes the record and the stored copy of a paused sandbox.
    AmendPaused(Amendment),
    /// Deletes the stored copy.
    Delete,
    /// Deletes the stored copy, unless another server has extended its retention.
    DeleteIfExpired,
    /// Drops the frozen instance, if there is one, and leaves the stored copy.
    Unload,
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
    Gone,
}

impl EndReason {
    /// Returns the name of the event in the audit log.
    pub fn audit_event(self) -> &'static str {
        match self {
            EndReason::Killed => "kill",
            EndReason::TimedOut => "timeout",
            EndReason::RetentionEnded => "expire",
            EndReason::Lost => "lost",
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
            Pausing(_) | Frozen | Stored | Resuming | Deleting => ReportedState::Paused,
            Gone => ReportedState::Gone,
        }
    }
}

/// Returns what `event` does to a sandbox in `state`. An event that means nothing in that state changes nothing.
pub fn transition(state: LifecycleState, event: Event) -> Result<Transition, WrongState> {
    use LifecycleState::*;
    let enter = |next| Transition { next, action: None };
    let perform = |next, action| Transition { next, action: Some(action) };
    let pause = |keep, cause| perform(PreparingPause(cause), Action::Pause { keep, cause });
    let destroy = |reason| perform(Gone, Action::Destroy(reason));
    let paused = |is_frozen| enter(if is_frozen { Frozen } else { Stored });

    Ok(match (state, event) {
        (Running, Event::Connect { timeout, .. }) => perform(Running, Action::ExtendTimeout(timeout)),
        (Running, Event::SetTimeout(timeout)) => perform(Running, Action::SetTimeout(timeout)),
        (Running, Event::Amend(amendment)) => perform(Running, Action::AmendRunning(amendment)),
        (Running, Event::Checkpoint(request)) => perform(Checkpointing, Action::Checkpoint(request)),
        (Running, Event::Pause(keep)) => pause(keep, PauseCause::Request),
        (Running, Event::TimedOut { auto_pause: Some(keep) }) => pause(keep, PauseCause::Timeout),
        (Running, Event::TimedOut { auto_pause: None }) => destroy(EndReason::TimedOut),
        (Running, Event::Stop { reason, auto_pause: Some(keep) }) => pause(keep, PauseCause::Stop(reason)),
        (Running, Event::Stop { reason, auto_pause: None }) => destroy(reason),
        (Running, Event::Kill) => destroy(EndReason::Killed),
        (Running | Checkpointing | Pausing(_), Event::AgentLost) => destroy(EndReason::Lost),

        (Checkpointing, Event::Continued) => enter(Running),

        (PreparingPause(cause), Event::PauseBegan) => enter(Pausing(cause)),
        (Pausing(PauseCause::Stop(_)), Event::Paused { .. }) => perform(Gone, Action::Unload),
        (Pausing(_), Event::Paused { is_frozen }) => paused(is_frozen),
        (PreparingPause(cause) | Pausing(cause), Event::PauseFailed { has_time_left }) => match cause {
            PauseCause::Request => enter(Running),
            // Its owner wanted it kept, so it runs on for as long as any sandbox may.
            PauseCause::Timeout if has_time_left => perform(Running, Action::SetTimeout(PAUSE_RETRY)),
            PauseCause::Timeout => destroy(EndReason::TimedOut),
            PauseCause::Stop(reason) => destroy(reason),
        },

        (Frozen | Stored, Event::Connect { timeout, keep }) => {
            perform(Resuming, Action::Resume { timeout, keep })
        }
        (Frozen | Stored, Event::Amend(amendment)) => perform(state, Action::AmendPaused(amendment)),
        (Frozen | Stored, Event::Kill) => perform(Deleting, Action::Delete),
        (Frozen | Stored, Event::RetentionEnded) => perform(Deleting, Action::DeleteIfExpired),
        (Frozen | Stored, Event::Stop { .. }) => perform(Gone, Action::Unload),
        (Frozen | Stored, Event::SetTimeout(_) | Event::Checkpoint(_)) => return Err(WrongState::Paused),
        (Frozen, Event::FreezeEnded | Event::AgentLost) => perform(Stored, Action::Unload),
        (Stored | Deleting, Event::StoredCopyGone) => perform(Gone, Action::Unload),

        (Resuming, Event::Resumed) => enter(Running),
        (Resuming | Deleting, Event::StillPaused { is_frozen }) => paused(is_frozen),
        (Deleting, Event::Deleted(reason)) => destroy(reason),

        (Gone, _) => return Err(WrongState::Gone),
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
    fn a_timeout_destroys_a_sandbox_without_auto_pause() {
        let result = after(Running, Event::TimedOut { auto_pause: None });
        assert!(matches!(result, (Gone, Some(Action::Destroy(EndReason::TimedOut)))));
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
        assert!(matches!(late, (Gone, Some(Action::Destroy(EndReason::TimedOut)))));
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
        assert!(matches!(after(Frozen, Event::AgentLost), (Stored, Some(Action::Unload))));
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
        is_stored: bool,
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

        fn perform(&mut self, action: Action, luck: u8) -> Option<Event> {
            let coin = luck >= 128;
            let still_paused = Event::StillPaused { is_frozen: self.has_instance };
            match (action, luck % 5) {
                (Action::Pause { .. }, 0) => Some(Event::PauseFailed { has_time_left: coin }),
                (Action::Pause { .. }, outcome) => {
                    self.apply(Event::PauseBegan);
                    Some(match outcome {
                        1 => Event::PauseFailed { has_time_left: coin },
                        2 => Event::AgentLost,
                        _ => {
                            self.is_stored = true;
                            self.has_instance = coin;
                            Event::Paused { is_frozen: coin }
                        }
                    })
                }
                (Action::Checkpoint(_), 0) => Some(Event::AgentLost),
                (Action::Checkpoint(_), _) => Some(Event::Continued),
                (Action::Resume { .. } | Action::Delete | Action::DeleteIfExpired, 0) => Some(still_paused),
                (Action::Resume { .. }, _) => {
                    self.is_stored = false;
                    self.has_instance = true;
                    Some(Event::Resumed)
                }
                (Action::Delete | Action::DeleteIfExpired, _) => {
                    self.is_stored = false;
                    Some(Event::Deleted(EndReason::Killed))
                }
                (Action::Unload, _) => {
                    self.has_instance = false;
                    None
                }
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
            Event::Stop { reason: EndReason::Shutdown, auto_pause: None },
            Event::Stop { reason: EndReason::Shutdown, auto_pause: Some(KEEP) },
            Event::TimedOut { auto_pause: None },
            Event::RetentionEnded,
            Event::AgentLost,
        ];
        let usual = vec![
            Event::Connect { timeout: MINUTE, keep: KEEP },
            Event::SetTimeout(MINUTE),
            Event::Pause(KEEP),
            Event::Checkpoint(FORK),
            Event::Amend(Amendment::Retention(None)),
            Event::TimedOut { auto_pause: Some(KEEP) },
            Event::FreezeEnded,
        ];
        prop_oneof![5 => prop::sample::select(usual), 1 => prop::sample::select(rare)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_history_rests_in_a_state_that_matches_what_exists(
            history in prop::collection::vec((outside_event(), any::<u8>()), 0..30),
        ) {
            let mut model = DriverModel { state: Running, has_instance: true, is_stored: false, ends_recorded: 0 };
            for (event, luck) in history {
                let is_stop = matches!(event, Event::Stop { .. });
                let may_delete = matches!(event, Event::Kill | Event::RetentionEnded | Event::Connect { .. });
                let was_stored = model.is_stored;
                model.drive(event, luck);

                let is_consistent = match model.state {
                    Running => model.has_instance && !model.is_stored && model.ends_recorded == 0,
                    Frozen => model.has_instance && model.is_stored && model.ends_recorded == 0,
                    Stored => !model.has_instance && model.is_stored && model.ends_recorded == 0,
                    // It is either left for the next server, or its end has been recorded once.
                    Gone => !model.has_instance && model.ends_recorded == u32::from(!model.is_stored),
                    _ => false,
                };
                prop_assert!(is_consistent, "{model:?}");
                prop_assert!(!is_stop || model.state == Gone);
                prop_assert!(!was_stored || model.is_stored || may_delete);
            }
        }
    }
}
