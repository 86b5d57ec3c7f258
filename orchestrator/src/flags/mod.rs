//! The flags that several commands share.

pub mod name_value;
pub mod policy;
pub mod sandbox;
