//! Applies the operator's defaults and ceilings to the limits that a request asks for.

use std::fmt::Display;
use std::time::Duration;

use super::compile::{self, RequestedCompile};
use super::error::InvalidRequest;
use super::limits::{DEFAULT_MEMORY_MIB, DEFAULT_STACK_MIB, Limits, RequestedLimits};
use super::run_options::RunOptions;

/// Holds one number to its ceiling, and returns the value to use, or `None` for the built-in default.
///
/// An `explicit` value above the ceiling is refused, because someone asked for it. A `built_in` one is lowered.
pub(super) fn apply_ceiling<T: PartialOrd + Display + Copy>(
    field: &str,
    explicit: Option<T>,
    built_in: T,
    ceiling: Option<T>,
) -> Result<Option<T>, InvalidRequest> {
    match (explicit, ceiling) {
        (Some(value), Some(ceiling)) if value > ceiling => Err(InvalidRequest::above_ceiling(
            format!("`{field}` of {value}"),
            field,
            format!("ask for at most {ceiling}"),
        )),
        (None, Some(ceiling)) if built_in > ceiling => Ok(Some(ceiling)),
        _ => Ok(explicit),
    }
}

/// Returns the program's limits: each is the request's, else the operator's default, else the built-in default.
pub(super) fn program_limits(
    requested: &RunOptions,
    defaults: &RunOptions,
    ceilings: &RunOptions,
) -> Result<Limits, InvalidRequest> {
    // A value that no server accepts is reported as out of range, and not as above this server's ceiling.
    Limits::new(requested.timeout, &requested.limits)?;

    let built_in = Limits::default();
    let timeout = requested.timeout.or(defaults.timeout);
    let timeout = apply_ceiling("timeout", timeout, built_in.timeout.as_secs_f64(), ceilings.timeout)?;
    macro_rules! limit {
        ($field:ident, $built_in:expr) => {
            apply_ceiling(
                concat!("limits.", stringify!($field)),
                requested.limits.$field.or(defaults.limits.$field),
                $built_in,
                ceilings.limits.$field,
            )?
        };
    }
    let granted = RequestedLimits {
        cpus: limit!(cpus, built_in.cpus),
        cpu_time: limit!(cpu_time, 0.0),
        memory_mib: limit!(memory_mib, DEFAULT_MEMORY_MIB),
        disk_mib: limit!(disk_mib, built_in.disk_mib),
        processes: limit!(processes, built_in.processes),
        stack_mib: limit!(stack_mib, built_in.stack_mib),
        output_bytes: limit!(output_bytes, built_in.output_bytes),
    };
    let mut limits = Limits::new(timeout, &granted)?;
    limits.memory_ceiling_mib = ceilings.limits.memory_mib;
    // The default CPU time follows from the timeout and the CPUs, so it can be lowered only now.
    if let Some(ceiling) = ceilings.limits.cpu_time {
        limits.cpu_time = limits.cpu_time.min(Duration::from_secs_f64(ceiling));
    }
    Ok(limits)
}

/// Returns the compiler's limits, for a program that has the limits `program`.
///
/// A compiler works on untrusted text, so the program's ceilings bind it too, unless it has ceilings of its own.
pub(super) fn compiler_limits(
    requested: &RequestedCompile,
    program: &Limits,
    defaults: &RunOptions,
    ceilings: &RunOptions,
) -> Result<Limits, InvalidRequest> {
    requested.check_ranges()?;
    let timeout_ceiling = ceilings.compile.timeout.or(ceilings.timeout);
    let memory_ceiling_mib = ceilings.compile.memory_mib.or(ceilings.limits.memory_mib);
    let timeout = requested.timeout.or(defaults.compile.timeout);
    let timeout =
        apply_ceiling("compile.timeout", timeout, compile::DEFAULT_TIMEOUT_SECONDS, timeout_ceiling)?;
    let memory_mib = requested.memory_mib.or(defaults.compile.memory_mib);
    // The compiler gets at least one whole CPU, if the ceilings allow that.
    let min_cpus = ceilings.limits.cpus.unwrap_or(1.0).min(1.0);
    let granted = RequestedLimits {
        cpus: Some(program.cpus.max(min_cpus)),
        memory_mib: apply_ceiling(
            "compile.memory_mib",
            memory_mib,
            compile::MIN_DEFAULT_MEMORY_MIB,
            memory_ceiling_mib,
        )?,
        disk_mib: Some(program.disk_mib),
        processes: Some(compile::PROCESSES.min(ceilings.limits.processes.unwrap_or(u32::MAX))),
        stack_mib: ceilings.limits.stack_mib.filter(|mib| *mib < DEFAULT_STACK_MIB),
        cpu_time: if ceilings.compile.timeout.is_none() { ceilings.limits.cpu_time } else { None },
        output_bytes: None,
    };
    let limits = Limits::new(timeout.or(Some(compile::DEFAULT_TIMEOUT_SECONDS)), &granted)?;
    Ok(Limits { memory_ceiling_mib, ..limits })
}
