//! This module puts control groups, both v1 and v2, behind one type.

mod counters;
mod discover;
mod group;

pub use self::counters::CgroupCounters;
pub use self::group::ControlGroup;
