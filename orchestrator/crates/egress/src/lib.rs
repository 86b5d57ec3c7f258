//! The egress proxy, which is the only way out of a sandbox that has a network.
//!
//! ```text
//!   lookup ──allowed name──▶ resolved here, checked, answered with an alias
//!   connect to an alias or an address ──allowed port and address──▶ dialled from the host ──▶ relayed
//! ```
//!
//! Each sandbox has sockets of its own, so whatever arrives on them is known to be that sandbox's.

#![forbid(unsafe_code)]

mod dns;
mod filter;
#[cfg(feature = "fuzz")]
mod fuzz;
mod host_egress;
mod http;
mod mask;
mod metered;
mod relay;
mod session;
mod sniff;
mod tls;
mod udp;
mod upstream;

pub use self::filter::{EgressFilter, ResolvedNames};
#[cfg(feature = "fuzz")]
pub use self::fuzz::fuzz;
pub use self::host_egress::HostEgress;
pub use self::session::ProxySession;
pub use self::tls::TlsInterceptor;
