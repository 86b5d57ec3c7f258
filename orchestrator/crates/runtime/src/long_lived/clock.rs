//! What happens to a long-lived sandbox with nobody asking: timeouts, expiry, and the server's end.

use std::sync::Arc;
use std::time::Duration;

use flashpan_backend::agent::Opener;
use flashpan_host::metrics::{METRICS, labels};
use flashpan_host::scaled_timeout;
use futures_util::future::OptionFuture;

use super::life::Held;
use super::{LongLivedSandbox, State, lock, now};
use crate::Error;

/// After a failure that may pass, such as a full disk.
const RESPITE: Duration = Duration::from_secs(60);

impl LongLivedSandbox {
    /// At its timeout, or as the server stops.
    async fn expire(&self, held: &mut Held, event: &str, may_wait: bool) {
        let pause = self.record().lifecycle.pause;
        if let Some(memory) = pause {
            match self.put_away(held, memory).await {
                Ok(()) => return,
                Err(error) => tracing::error!("sandbox {} could not be paused: {error}", self.id),
            }
            // Its owner wanted it kept, so it runs on for as long as any may.
            self.set_end(RESPITE);
            if may_wait && self.record().end_at > now() {
                return;
            }
        }
        if self.state() == State::Running {
            self.end(held, event)
                .await
                .unwrap_or_else(|error| tracing::error!("sandbox {}: {error}", self.id));
        }
    }

    /// Another server on this home may have changed its retention, or paused it anew.
    async fn discard(&self, held: &mut Held) -> Result<(), Error> {
        let (claim, stored) = match self.stored(held) {
            Err(Error::NotFound(..)) => {
                self.forget();
                return Ok(());
            }
            found => found?,
        };
        let is_expired = stored.record.expires_at().is_some_and(|at| at <= now());
        held.claim = (is_expired || held.body.is_some()).then_some(claim);
        self.record().paused_at = stored.record.paused_at;
        self.record().lifecycle = stored.record.lifecycle;
        if is_expired { self.end(held, "expire").await } else { Ok(()) }
    }

    pub(super) async fn retire(&self, event: &str) {
        let mut held = self.turn.lock().await;
        if self.state() == State::Running {
            self.expire(&mut held, event, false).await;
        }
        *held = Held::default();
        self.forget();
        lock(&self.residents.known).remove(&self.id);
    }

    /// When something is next due: its timeout, the end of its retention, or of a frozen container's lifetime.
    fn due(&self, held: &Held) -> Option<u64> {
        let (state, record) = (self.state(), self.record());
        let thaws = record.paused_at.filter(|_| held.body.is_some());
        let thaws = thaws.map(|at| at + u64::from(self.residents.settings.max_lifetime) * 1000);
        if state == State::Running {
            Some(record.end_at)
        } else {
            record.expires_at().into_iter().chain(thaws).min()
        }
    }

    pub(super) async fn keep_time(self: Arc<Self>) {
        loop {
            let mut held = self.turn.lock().await;
            let is_expired = self.record().expires_at().is_some_and(|at| at <= now());
            let agent = held.body.as_ref().map(|body| body.sandbox.agent.opener());
            let is_lost = agent.as_ref().is_some_and(|agent| !agent.is_connected());
            let ended = match (self.state(), self.due(&held)) {
                (State::Gone, _) => return,
                (State::Running, _) if self.line().is_none() => self.end(&mut held, "lost").await,
                (State::Running, _) if self.is_mute() => {
                    tracing::warn!("sandbox {} has stopped answering, and is given up", self.id);
                    METRICS.losses.get_or_create(&labels([("cause", &"mute")])).inc();
                    self.line().inspect(|line| line.sever("it stopped answering"));
                    Ok(())
                }
                (State::Running, Some(due)) if due <= now() => {
                    self.expire(&mut held, "timeout", true).await;
                    Ok(())
                }
                (State::Paused, _) if is_expired => self.discard(&mut held).await,
                (State::Paused, Some(due)) if due <= now() || is_lost => {
                    (*held, self.record().facts.memory_kept) = (Held::default(), false);
                    Ok(())
                }
                (_, due) => {
                    drop(held);
                    // The clock may be set meanwhile, so no sleep is long.
                    let left = Duration::from_millis(due.map_or(u64::MAX, |due| due.saturating_sub(now())));
                    tokio::select! {
                        () = tokio::time::sleep(left.min(scaled_timeout(60))) => {}
                        () = self.changed.notified() => {}
                        () = self.sample_until_mute() => {}
                        Some(()) = OptionFuture::from(agent.as_ref().map(Opener::lost)) => {}
                    }
                    continue;
                }
            };
            drop(held);
            if let Err(error) = ended {
                tracing::warn!("sandbox {}: {error}", self.id);
                tokio::time::sleep(RESPITE).await;
            }
        }
    }
}
