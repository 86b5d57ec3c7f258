//! Running the program on this machine, with no server.

use std::sync::Arc;

use anyhow::Result;
use flashpan_audit::AuditLog;
use flashpan_backend::Stdin;
use flashpan_host::store::cache::Cache;
use flashpan_host::store::home::Home;
use flashpan_image::ImageCatalog;
use flashpan_protocol::Stream;
use flashpan_runtime::{
    Capacity, HostResources, Principal, Queueing, Runner, RuntimeError, Scheduler, Tiers,
};
use flashpan_server::wire::{ExecuteRequest, ExecuteResult};
use flashpan_types::policy::Tier;

use crate::config::{Callers, Config};
use crate::console::printer::Printer;
use crate::console::stdin;
use crate::local_user::local_user_id;
use crate::tier_notice::announce_tier_unless_requested;

/// Runs `request` in a fresh sandbox. With a `printer`, the output goes there instead of into the result.
pub async fn run(
    request: ExecuteRequest,
    config: &Config,
    printer: Option<&Printer>,
) -> Result<ExecuteResult> {
    let home = Home::open()?;
    let cache = Cache::open()?;
    let rules = Arc::new(config.rules(&home, &cache, Callers::Local)?);
    let proxy = config.proxy(&home, Callers::Local)?;
    let caller = Principal::operator(local_user_id(), Arc::clone(&rules));
    let refusals = RefusalLog { log: proxy.log.clone(), caller: &caller };

    let requested_tier = request.tier;
    let (spec, _) = request.into_run_spec(&rules).map_err(|error| refusals.record(error))?;
    // Input can be validated only if it is all there before the program starts.
    let mut validated_input = None;
    if spec.policy.validate {
        let input = stdin::read_to_string().await?.into_bytes();
        spec.validate_input(&input).map_err(|error| refusals.record(error))?;
        validated_input = Some(input);
    }

    let tiers = Tiers::new(ImageCatalog::new(&home, cache), config.backend_settings(&home)?)?;
    let scheduler = start_scheduler(tiers, requested_tier, spec.image_name(), &refusals).await?;
    let runner = Runner::new(scheduler, proxy);
    let mut run =
        runner.admit(&caller, None, spec, Queueing::Bounded).await.map_err(|error| refusals.record(error))?;

    let input = match validated_input {
        Some(bytes) => Stdin::Bytes(bytes),
        None => stdin::stream_chunks().map_or(Stdin::EMPTY, Stdin::Streamed),
    };
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let mut on_output = |stream, bytes| match (printer, stream) {
        (Some(printer), _) => printer.print(stream, bytes),
        (None, Stream::Main) => stdout.extend(bytes),
        (None, Stream::Stderr) => stderr.extend(bytes),
    };
    let outcome = run.execute(input, &mut on_output).await?;
    Ok(ExecuteResult::new(outcome, stdout, stderr))
}

/// Chooses the tier, and starts a scheduler with room for one run.
async fn start_scheduler(
    tiers: Tiers,
    requested_tier: Option<Tier>,
    image: &str,
    refusals: &RefusalLog<'_>,
) -> Result<Arc<Scheduler>> {
    if requested_tier.is_none_or(Tier::has_image) {
        tiers.images.find(image).map_err(|error| match error.downcast() {
            Ok(invalid) => refusals.record(RuntimeError::Invalid(invalid)).into(),
            Err(error) => error,
        })?;
    }
    let choice = tiers.choose(requested_tier, None, image).await.inspect_err(|error| {
        refusals.record(RuntimeError::TierUnavailable(
            requested_tier.unwrap_or(Tier::Container),
            error.to_string(),
        ));
    })?;
    announce_tier_unless_requested(&tiers, &choice, requested_tier);
    Scheduler::start(tiers, choice, &[], Capacity::ONE, HostResources::default()).await
}

/// A `RefusalLog` records a refused run in the audit log, as a server would.
struct RefusalLog<'a> {
    log: AuditLog,
    caller: &'a Principal,
}

impl RefusalLog<'_> {
    /// Records `error`, and returns it.
    fn record(&self, error: impl Into<RuntimeError>) -> RuntimeError {
        let error = error.into();
        self.log.record_refusal(&flashpan_audit::RefusalRecord {
            key: Some(self.caller.id().as_str()),
            error_code: error.code(),
            message: &error.to_string(),
            ..Default::default()
        });
        error
    }
}
