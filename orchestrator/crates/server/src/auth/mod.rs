//! Authentication: who a request is from, and whether that key may make it now.

mod authenticator;
mod caller;
mod layer;
mod refusal_sampler;

pub use self::authenticator::{Authenticator, KEY_SEGMENT, OperatorKey};
pub use self::caller::Caller;
pub use self::layer::require_key;
pub use self::refusal_sampler::RefusalSampler;
