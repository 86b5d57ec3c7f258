//! A runtime on the fake backend, for tests.

use flashpan_backend::BackendFactory;
use flashpan_backend::fake::FakeBackend;
use flashpan_image::BASE;
use flashpan_types::policy::Tier;

use crate::pools::Capacity;
use crate::proxy::Proxy;
use crate::run::Runner;
use crate::scheduler::{HostResources, Scheduler};
use crate::tiers::Tiers;

impl Runner {
    /// Returns a runner whose every tier is `backend`, and whose default tier is `container`. It keeps no audit log, and
    /// works under tokio's paused time. `Principals::for_command_line` gives a caller for it.
    ///
    /// It starts one sandbox at once, and panics if `backend` is scripted to fail that.
    pub async fn fake(backend: &FakeBackend, capacity: Capacity) -> Runner {
        let start = async {
            let tiers = Tiers::on(BackendFactory::fake(backend.clone())?);
            let choice = tiers.choose(Some(Tier::Container), None, BASE).await?;
            Scheduler::start(tiers, choice, &[], capacity, HostResources::default()).await
        };
        Runner::new(start.await.expect("the fake backend starts"), Proxy::default())
    }
}
