//! A token bucket, for limits that are given as a number per minute.

use std::time::Duration;

use tokio::time::Instant;

/// A `TokenBucket` allows a steady number of events per minute, and a burst of up to one minute's worth.
#[derive(Debug)]
pub struct TokenBucket {
    pub per_minute: u32,
    tokens: f64,
    refilled_at: Instant,
}

impl TokenBucket {
    /// Returns a full bucket.
    pub fn new(per_minute: u32) -> TokenBucket {
        TokenBucket { per_minute, tokens: per_minute.into(), refilled_at: Instant::now() }
    }

    /// Takes one token if there is one, and says whether there was.
    pub fn try_take(&mut self) -> bool {
        let now = Instant::now();
        let minutes = (now - self.refilled_at).as_secs_f64() / 60.0;
        let capacity = f64::from(self.per_minute);
        self.tokens = (self.tokens + minutes * capacity).min(capacity);
        self.refilled_at = now;
        let has_token = self.tokens >= 1.0;
        if has_token {
            self.tokens -= 1.0;
        }
        has_token
    }

    /// Returns how long after the last attempt to take a token the next token is there.
    pub fn time_to_next_token(&self) -> Duration {
        Duration::from_secs_f64((1.0 - self.tokens).max(0.0) * 60.0 / f64::from(self.per_minute.max(1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_rate_allows_a_minutes_burst_and_then_a_steady_flow() {
        let mut bucket = TokenBucket::new(60);
        assert_eq!((0..100).filter(|_| bucket.try_take()).count(), 60);
        tokio::time::advance(Duration::from_millis(5500)).await;
        assert_eq!((0..100).filter(|_| bucket.try_take()).count(), 5);
        assert_eq!(bucket.time_to_next_token(), Duration::from_millis(500));
        tokio::time::advance(Duration::from_secs(3600)).await;
        assert_eq!((0..100).filter(|_| bucket.try_take()).count(), 60);
    }
}
