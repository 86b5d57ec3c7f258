//! A rate that allows a minute's worth at once.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Debug)]
pub struct Rate {
    pub per_minute: u32,
    left: f64,
    counted: Instant,
}

impl Rate {
    pub fn new(per_minute: u32) -> Rate {
        Rate { per_minute, left: per_minute.into(), counted: Instant::now() }
    }

    pub fn take(&mut self) -> bool {
        let minutes = std::mem::replace(&mut self.counted, Instant::now()).elapsed().as_secs_f64() / 60.0;
        self.left = (self.left + minutes * f64::from(self.per_minute)).min(self.per_minute.into());
        let has_one = self.left >= 1.0;
        self.left -= f64::from(u8::from(has_one));
        has_one
    }

    /// Until the next can be taken.
    pub fn wait(&self) -> Duration {
        Duration::from_secs_f64((1.0 - self.left).max(0.0) * 60.0 / f64::from(self.per_minute.max(1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_rate_allows_a_minutes_burst_and_then_a_steady_flow() {
        let mut rate = Rate::new(60);
        assert_eq!((0..100).filter(|_| rate.take()).count(), 60);
        tokio::time::advance(Duration::from_millis(5500)).await;
        assert_eq!((0..100).filter(|_| rate.take()).count(), 5);
        assert_eq!(rate.wait(), Duration::from_millis(500));
        tokio::time::advance(Duration::from_secs(3600)).await;
        assert_eq!((0..100).filter(|_| rate.take()).count(), 60);
    }
}
