//! Finding the sandbox whose token signed a URL. E2B's URLs name no sandbox, so tokens must be tried one by one.
//!
//! Anybody can make a URL up, so only a short list of likely signers is tried for free. A search of the others counts
//! against the rate of the request's source. A flood therefore locks out only URLs of unlikely sandboxes, and only
//! those that come from where the flood does.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use flashpan_host::lock;

use crate::error::ApiError;
use crate::source::{Source, SourceRateLimit};

/// This many tokens are tried for free, and as many more for each unit of a source's rate.
const BATCH: usize = 256;
const BATCHES_PER_MINUTE: u32 = 12_000;

/// Returns the refusal for a source that has caused too many searches for a sandbox.
pub fn too_many_searches() -> ApiError {
    ApiError::overloaded("too many requests from this address name no known sandbox; retry shortly")
}

/// A `SignerSearch` finds signers of type `T` at a bounded cost.
#[derive(Debug)]
pub struct SignerSearch<T> {
    /// These are the last signers that were found, the latest first, and then the likeliest at the last search.
    likely: Mutex<Arc<VecDeque<Weak<T>>>>,
    /// This is how many candidates the last search had.
    candidates: AtomicUsize,
    rate: SourceRateLimit,
}

impl<T> Default for SignerSearch<T> {
    fn default() -> Self {
        SignerSearch {
            likely: Mutex::default(),
            candidates: AtomicUsize::new(0),
            rate: SourceRateLimit::new(BATCHES_PER_MINUTE),
        }
    }
}

impl<T> SignerSearch<T> {
    /// Returns the candidate that `has_signed` accepts. `all` lists the candidates, and a lower `rank` is likelier.
    pub fn find<K: Ord>(
        &self,
        source: &Source,
        has_signed: impl Fn(&T) -> bool,
        all: impl FnOnce() -> Vec<Arc<T>>,
        rank: impl Fn(&T) -> K,
    ) -> Result<Option<Arc<T>>, ApiError> {
        let batches = self.candidates.load(Ordering::Relaxed).div_ceil(BATCH);
        if batches > 1 {
            let likely = Arc::clone(&lock(&self.likely));
            if let Some(signer) = likely.iter().filter_map(Weak::upgrade).find(|one| has_signed(one)) {
                return Ok(Some(signer));
            }
            if !(0..batches).all(|_| self.rate.try_take(source)) {
                return Err(too_many_searches());
            }
        }
        let mut all = all();
        self.candidates.store(all.len(), Ordering::Relaxed);
        let signer = all.iter().find(|one| has_signed(one)).cloned();
        if all.len() > BATCH {
            all.sort_by_cached_key(|one| rank(one));
            self.remember(signer.as_ref(), &all);
        }
        Ok(signer)
    }

    /// Renews the likely signers. The first quarter keeps those that searches have found, and the rest is by rank.
    fn remember(&self, signer: Option<&Arc<T>>, ranked: &[Arc<T>]) {
        const FOUND: usize = BATCH / 4;
        let mut likely = lock(&self.likely);
        let earlier = likely.iter().cloned().chain(std::iter::repeat_with(Weak::new));
        let found = signer.map(Arc::downgrade).into_iter().chain(earlier).take(FOUND);
        *likely = Arc::new(found.chain(ranked.iter().map(Arc::downgrade)).take(BATCH).collect());
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_costs_a_fixed_amount_and_locks_out_only_its_own_unlikely_signers() {
        let all: Vec<_> = (0..10_000).map(Arc::new).collect();
        let search = SignerSearch::default();
        let tried = Cell::new(0);
        let find = |source: &Source, wanted: u32| {
            tried.set(0);
            let has_signed = |one: &u32| {
                tried.set(tried.get() + 1);
                *one == wanted
            };
            search.find(source, has_signed, || all.clone(), |one| *one).ok().map(|found| found.is_some())
        };
        let flooder = Source::Address([10, 0, 0, 1].into());
        assert_eq!(find(&flooder, 9000), Some(true));
        while search.rate.try_take(&flooder) {}

        assert_eq!(find(&flooder, u32::MAX), None);
        assert!(tried.get() <= BATCH);
        assert_eq!([5, 9000, 9001].map(|wanted| find(&flooder, wanted)), [Some(true), Some(true), None]);
        assert_eq!([9001, u32::MAX].map(|wanted| find(&Source::Peer, wanted)), [Some(true), Some(false)]);
    }
}
