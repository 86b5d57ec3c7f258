//! Deciding whether a request's credential lets it into the sandbox that it addresses.

use std::cmp::Reverse;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use flashpan_runtime::long_lived::{LongLivedSandbox, LongLivedSandboxes, ReportedState};

use super::address::{ACCESS_TOKEN, SandboxAddress, SignedFileUrl, TRAFFIC_TOKEN, matches_secret};
use super::endpoint::{ENVD_PORT, Endpoint, INTERPRETER_PORT};
use super::error::GatewayError;
use super::signers::SignerSearch;
use super::watchers::Watchers;
use crate::auth::Authenticator;
use crate::body::BodyBudget;
use crate::connections::source_of;
use crate::error::ApiError;
use crate::headers::header_text;

/// The `SandboxGateway` is the state of the layer that serves requests into sandboxes.
#[derive(Debug)]
pub struct SandboxGateway {
    sandboxes: Arc<LongLivedSandboxes>,
    pub(super) authenticator: Arc<Authenticator>,
    pub(super) bodies: BodyBudget,
    pub(super) watchers: Watchers,
    signers: SignerSearch<LongLivedSandbox>,
}

/// An `AuthorizedTarget` is the sandbox and the endpoint that a request may reach.
#[derive(Debug)]
pub struct AuthorizedTarget {
    pub sandbox: Arc<LongLivedSandbox>,
    pub endpoint: Endpoint,
}

impl SandboxGateway {
    /// Returns a gateway into `sandboxes`.
    pub fn new(
        sandboxes: Arc<LongLivedSandboxes>,
        authenticator: Arc<Authenticator>,
        bodies: BodyBudget,
    ) -> SandboxGateway {
        SandboxGateway {
            sandboxes,
            authenticator,
            bodies,
            watchers: Watchers::start(),
            signers: SignerSearch::default(),
        }
    }

    /// Checks the credential of a request for a sandbox. Returns `None` if the request is for the server itself.
    pub fn authorize(&self, request: &Request) -> Option<Result<AuthorizedTarget, GatewayError>> {
        let address = SandboxAddress::parse(request.headers());
        if address.as_ref().is_none_or(|address| address.port == Some(ENVD_PORT))
            && let Some(url) = SignedFileUrl::parse(request)
        {
            return Some(self.authorize_signed_url(&url, address.as_ref(), request));
        }
        Some(self.authorize_address(&address?, request))
    }

    fn authorize_signed_url(
        &self,
        url: &SignedFileUrl,
        address: Option<&SandboxAddress<'_>>,
        request: &Request,
    ) -> Result<AuthorizedTarget, GatewayError> {
        let refuse = |message| Err(GatewayError::new(StatusCode::UNAUTHORIZED, message));
        let verifier = url.verifier();
        let has_signed = |sandbox: &LongLivedSandbox| {
            verifier.as_ref().is_some_and(|is_signed_with| is_signed_with(&sandbox.record().access_token))
        };
        let rank = |sandbox: &LongLivedSandbox| {
            (sandbox.state() != ReportedState::Running, Reverse(sandbox.record().started_at))
        };
        let id = match address {
            _ if verifier.is_none() => None,
            Some(address) => Some(address.id.to_owned()),
            None => {
                let source = source_of(request.extensions());
                let found = self.signers.find(&source, has_signed, || self.sandboxes.known(), rank)?;
                found.map(|sandbox| sandbox.id.clone())
            }
        };
        // A remembered handle may be of a sandbox that has gone, so even that is looked up.
        let signer = id.and_then(|id| self.sandboxes.find(&id)).filter(|sandbox| has_signed(sandbox));
        match signer {
            None => refuse("the signature is wrong, or its sandbox has gone"),
            Some(_) if url.is_expired() => refuse("signature is already expired"),
            Some(sandbox) => Ok(AuthorizedTarget { sandbox, endpoint: Endpoint::Files }),
        }
    }

    fn authorize_address(
        &self,
        address: &SandboxAddress<'_>,
        request: &Request,
    ) -> Result<AuthorizedTarget, GatewayError> {
        let sandbox = self.sandboxes.find(address.id).ok_or_else(GatewayError::sandbox_not_found)?;
        // A port that is no number is treated as port 0, and reported only to a caller who may reach the guest's ports.
        let endpoint = Endpoint::parse(address.port.unwrap_or(0), request.uri().path());
        if !self.has_credential(&sandbox, address, &endpoint, request.headers()) {
            return Err(self.refusal(address, request.headers()));
        }
        if endpoint == Endpoint::GuestPort(0) {
            return Err(GatewayError::invalid("E2b-Sandbox-Port must be from 1 to 65535"));
        }
        Ok(AuthorizedTarget { sandbox, endpoint })
    }

    fn has_credential(
        &self,
        sandbox: &LongLivedSandbox,
        address: &SandboxAddress<'_>,
        endpoint: &Endpoint,
        headers: &HeaderMap,
    ) -> bool {
        let record = sandbox.record();
        // Unless the owner has said whether its ports are public, they are open to whoever knows the host token.
        let ports_are_open =
            record.is_public.unwrap_or_else(|| matches_secret(address.label, &record.host_token));
        self.authenticator.principals_in(headers).any(|principal| *principal.id() == record.owner)
            || matches_secret(header_text(headers, ACCESS_TOKEN), &record.access_token)
            || (endpoint.accepts_traffic_token()
                && matches_secret(header_text(headers, TRAFFIC_TOKEN), &record.traffic_token))
            || (matches!(endpoint, Endpoint::GuestPort(_)) && ports_are_open)
    }

    fn refusal(&self, address: &SandboxAddress<'_>, headers: &HeaderMap) -> GatewayError {
        // To another key, the sandbox does not exist.
        if self.authenticator.principals_in(headers).next().is_some() {
            return GatewayError::sandbox_not_found();
        }
        if matches!(address.port, Some(ENVD_PORT | INTERPRETER_PORT)) {
            let message = "this sandbox's token was not sent; send it as X-Access-Token, or send the API key";
            return ApiError::unauthorized(message).into();
        }
        let message = "this port is not public; send the sandbox's E2B-Traffic-Access-Token";
        GatewayError::new(StatusCode::FORBIDDEN, message)
    }
}
