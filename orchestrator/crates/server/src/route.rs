//! What a route declares about itself, so that no layer has to recognise a path.

use axum::http::Method;
use axum::routing::MethodRouter;

use crate::error::ApiError;

/// A `Route` is one path, with its handlers and its policy.
#[derive(Debug)]
pub struct Route {
    pub path: String,
    pub handlers: MethodRouter,
    pub policy: RoutePolicy,
}

/// A `RoutePolicy` tells the layers how to treat a route. They find it among the request's extensions.
///
/// The default is the strictest: the route needs an ordinary key in a header, and is logged.
#[derive(Debug, Default, Clone, Copy)]
pub struct RoutePolicy {
    pub access: RouteAccess,
    pub key_in_path: KeyInPath,
    pub error_dialect: ErrorDialect,
    pub placement: NodePlacement,
    /// Whether the route's requests are left out of the request log.
    pub is_unlogged: bool,
}

/// `RouteAccess` says who may call a route.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum RouteAccess {
    /// The operator may, and any key that was not made for metrics.
    #[default]
    Key,
    /// The operator may, and a key that was made for metrics. Other keys may not, because metrics cover every key.
    MetricsKey,
    /// Anyone may send `GET` and `HEAD`. Other methods need a key.
    PublicRead,
    /// A `PUT` goes to its handler with no key, and the handler checks the URL's signature. Other methods need a key.
    SignedPut,
}

/// `KeyInPath` says whether the key may come as `/k/KEY/...`, for clients that can send no header.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum KeyInPath {
    /// The key must be in a header.
    #[default]
    No,
    /// The key must be in a header, but the route has a twin below `/k/KEY`, which a refusal suggests.
    Suggested,
    /// The key may be in the path or in a header.
    Accepted,
}

/// `ErrorDialect` says which statuses and field names a route's errors use.
#[derive(Debug, Default, Clone, Copy)]
pub enum ErrorDialect {
    #[default]
    Flashpan,
    SandboxFusion,
}

/// `NodePlacement` says which node of a cluster answers a route.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum NodePlacement {
    /// The node that received the request answers it.
    #[default]
    Here,
    /// A `POST` starts a run on a node that has room for it.
    NewRun(RunFormat),
    /// A `POST` starts a sandbox on a node that has room for it, and a `GET` merges every node's list.
    SandboxCollection,
    /// A `GET` merges every node's list of snapshots.
    SnapshotCollection,
    /// The node that holds the sandbox `{id}` answers.
    SandboxHolder,
    /// The node that wrote the receipt `{id}` answers.
    ReceiptWriter,
    /// The node that builds the key's templates answers, unless another holds the `{build}` or the `{id}` to delete.
    TemplateBuilder,
}

/// `RunFormat` names the JSON in which a run is requested.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunFormat {
    Execute,
    RunCode,
}

impl Route {
    /// Returns a route with the default policy.
    pub fn new(path: impl Into<String>, handlers: MethodRouter) -> Route {
        Route { path: path.into(), handlers, policy: RoutePolicy::default() }
    }

    /// Sets who may call the route.
    pub fn access(mut self, access: RouteAccess) -> Route {
        self.policy.access = access;
        self
    }

    /// Sets whether the key may be in the path.
    pub fn key_in_path(mut self, key_in_path: KeyInPath) -> Route {
        self.policy.key_in_path = key_in_path;
        self
    }

    /// Sets the dialect in which the layers refuse a caller who has a key.
    pub fn error_dialect(mut self, dialect: ErrorDialect) -> Route {
        self.policy.error_dialect = dialect;
        self
    }

    /// Sets which node of a cluster answers the route.
    pub fn placement(mut self, placement: NodePlacement) -> Route {
        self.policy.placement = placement;
        self
    }

    /// Leaves the route's requests out of the request log.
    pub fn unlogged(mut self) -> Route {
        self.policy.is_unlogged = true;
        self
    }
}

impl RouteAccess {
    /// Says whether a request with this method carries a signed URL in place of a key.
    pub fn is_signed(self, method: &Method) -> bool {
        self == RouteAccess::SignedPut && method == Method::PUT
    }

    /// Says whether a request with this method must carry a key.
    pub fn needs_key(self, method: &Method) -> bool {
        let is_public = self == RouteAccess::PublicRead && matches!(*method, Method::GET | Method::HEAD);
        !is_public && !self.is_signed(method)
    }
}

impl ErrorDialect {
    /// Returns `error` as this dialect's clients expect it.
    pub fn translate(self, error: ApiError) -> ApiError {
        match self {
            ErrorDialect::Flashpan => error,
            ErrorDialect::SandboxFusion => error.for_sandbox_fusion(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_declared_methods_go_without_a_key() {
        let keyless = |access: RouteAccess| {
            let methods =
                [Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::DELETE, Method::OPTIONS];
            methods.into_iter().filter(|method| !access.needs_key(method)).collect::<Vec<_>>()
        };
        assert!(keyless(RoutePolicy::default().access).is_empty());
        assert!(keyless(RouteAccess::MetricsKey).is_empty());
        assert_eq!(keyless(RouteAccess::PublicRead), [Method::GET, Method::HEAD]);
        assert_eq!(keyless(RouteAccess::SignedPut), [Method::PUT]);
    }
}
