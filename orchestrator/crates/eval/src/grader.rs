//! One worker's grading of one job's samples, in sandboxes that it keeps from one to the next.

use std::sync::Arc;
use std::time::Duration;

use flashpan_host::store::room::Room;
use flashpan_runtime::{Cells, Error, Principals, Runner};
use flashpan_types::OwnerId;
use flashpan_types::policy::Tier;
use tokio::time::sleep;

use super::formats::Problem;
use super::{Isolate, JobOptions, Row, judge};

/// A `GradingContext` holds the parts of the runtime that grading a job uses.
#[derive(Debug, Clone)]
pub struct GradingContext {
    pub runner: Runner,
    /// A job's owner is looked up for each sample, so that a change to a key binds its running jobs.
    pub principals: Arc<Principals>,
    pub disk: Room,
}

#[derive(Debug)]
pub struct Grader {
    context: GradingContext,
    tier: Tier,
    owner: OwnerId,
    turn: Option<Cells>,
}

/// On a server a full disk holds a job up, and fails none of its samples. Returns whether it waited.
pub(super) async fn wait_for_room(disk: &Room) -> bool {
    let is_full = disk.in_home(0).is_err();
    if is_full {
        sleep(Duration::from_secs(1)).await;
    }
    is_full
}

impl Grader {
    pub fn new(context: &GradingContext, tier: Tier, owner: &OwnerId) -> Grader {
        Grader { context: context.clone(), tier, owner: owner.clone(), turn: None }
    }

    /// Gives up its slot and its sandboxes until the next sample.
    pub fn rest(&mut self) {
        self.turn = None;
    }

    /// What the sample's row gains. It waits out whatever passes by itself.
    pub async fn grade(
        &mut self,
        problem: &Problem,
        sample: &Row,
        options: &JobOptions,
    ) -> Result<Row, Error> {
        let Grader { context, tier, owner, turn } = self;
        let has_room = || context.disk.in_home(0).is_ok();
        loop {
            // A job whose owner is unknown, or has ceilings that cannot be applied, waits for the operator to mend that.
            let caller = context.principals.resolve(owner).ok().filter(|caller| caller.rules().is_ok());
            if let Some(caller) = caller.filter(|_| has_room()) {
                turn.take_if(|cells| !Arc::ptr_eq(cells.caller(), &caller));
                let cells = turn.get_or_insert_with(|| Cells::for_job(&context.runner, &caller, *tier));
                let judged = match problem.trial(sample, options, cells.rules()?) {
                    Ok(trial) => judge(cells, &trial).await,
                    Err(invalid) => Err(invalid.into()),
                };
                if options.isolate == Some(Isolate::Sandbox) {
                    cells.discard_sandboxes();
                }
                let may_pass = |error: &Error| {
                    error.is_transient() || matches!(error, Error::DiskFull(_)) || !has_room()
                };
                if !judged.as_ref().is_err_and(may_pass) {
                    return judged.map(|judged| judged.row(problem.cases()));
                }
            }
            // Others may use the turn while an image is built, or room is made.
            *turn = None;
            sleep(Duration::from_secs(1)).await;
        }
    }
}
