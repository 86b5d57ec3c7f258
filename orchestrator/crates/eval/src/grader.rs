//! One worker's grading of one job's samples, in sandboxes that it keeps from one to the next.

use std::sync::Arc;
use std::time::Duration;

use flashpan_runtime::{Cells, Engine, Error};
use flashpan_types::policy::Tier;
use tokio::time::sleep;

use super::formats::Problem;
use super::{Isolate, JobOptions, Row, judge};

#[derive(Debug)]
pub struct Grader {
    engine: Arc<Engine>,
    tier: Tier,
    key: String,
    turn: Option<Cells>,
}

/// On a server a full disk holds a job up, and fails none of its samples. Returns whether it waited.
pub(super) async fn wait_for_room(engine: &Engine) -> bool {
    let is_full = engine.services.room.in_home(0).is_err();
    if is_full {
        sleep(Duration::from_secs(1)).await;
    }
    is_full
}

impl Grader {
    pub fn new(engine: &Arc<Engine>, tier: Tier, key: &str) -> Grader {
        Grader { engine: Arc::clone(engine), tier, key: key.into(), turn: None }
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
        let Grader { engine, tier, key, turn } = self;
        let has_room = || engine.services.room.in_home(0).is_ok();
        loop {
            turn.take_if(|cells| cells.is_outdated());
            if has_room() && !engine.tenants.has_fault(key) {
                let cells = turn.get_or_insert_with(|| engine.cells_for_batch(*tier, key));
                let judged = match problem.trial(sample, options, cells.services()) {
                    Ok(trial) => judge(cells, &trial).await,
                    Err(invalid) => Err(invalid.into()),
                };
                if options.isolate == Some(Isolate::Sandbox) {
                    cells.discard();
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
