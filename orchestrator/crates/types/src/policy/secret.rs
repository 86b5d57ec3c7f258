//! Secrets: headers that the egress proxy adds to requests, and that the sandbox never sees.

use hyper::header::{HeaderName, HeaderValue};
use serde::Serialize;

use super::egress_rule::{EgressRule, HostPattern};
use super::error::{InvalidRequest, quote};
use super::request::RequestedSecret;

/// A shorter token would also be found, and masked, in innocent output.
const TOKEN_LENGTHS: std::ops::RangeInclusive<usize> = 8..=8192;

/// No secret may set one of these, because they decide where a request goes and where it ends.
const FRAMING_HEADERS: [&str; 5] = ["host", "content-length", "transfer-encoding", "connection", "upgrade"];

/// A `Secret` is a header that is added to requests for one host. Neither `Debug` nor `Serialize` shows its value.
#[derive(Debug, Clone, Serialize)]
pub struct Secret {
    pub host: EgressRule,
    #[serde(serialize_with = "serialize_header_name")]
    pub header: HeaderName,
    #[serde(skip)]
    pub value: HeaderValue,
    /// The header is also added to requests that are not sent over TLS.
    pub plain_http: bool,
    /// This is the offset in `value` of the token, which is the part that must never be shown.
    #[serde(skip)]
    token_start: usize,
}

fn serialize_header_name<S: serde::Serializer>(name: &HeaderName, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(name.as_str())
}

impl Secret {
    /// Validates a secret. The header's value will be `prefix`, which is not secret, followed by the requested value.
    pub fn new(requested: &RequestedSecret, prefix: &str) -> Result<Secret, InvalidRequest> {
        let invalid = |problem: &str| {
            InvalidRequest::policy(format!("the secret for {} {problem}", quote(&requested.host)))
        };
        let host: EgressRule = requested.host.parse()?;
        let is_one_host = match &host.host {
            HostPattern::Name(_) => true,
            HostPattern::Net(net) => net.prefix_len() == net.max_prefix_len(),
            HostPattern::Public | HostPattern::Suffix(_) => false,
        };
        if !is_one_host {
            return Err(invalid("would go to many hosts; name one"));
        }
        let header = requested
            .header
            .parse::<HeaderName>()
            .ok()
            .filter(|name| !FRAMING_HEADERS.contains(&name.as_str()));
        let header =
            header.ok_or_else(|| invalid("has no usable `header`; name one such as Authorization"))?;
        let text = requested.value.trim();
        let value = HeaderValue::from_str(&format!("{prefix}{text}"))
            .ok()
            .filter(|_| text.is_ascii() && TOKEN_LENGTHS.contains(&text.len()));
        let mut value =
            value.ok_or_else(|| invalid("needs a value of 8 to 8192 printable ASCII characters"))?;
        value.set_sensitive(true);
        // A server may echo a value without its scheme, such as `Bearer ` or `token=`.
        let scheme = text
            .split_once([' ', '='])
            .filter(|(scheme, token)| scheme.len() <= 16 && TOKEN_LENGTHS.contains(&token.len()));
        let token_start = prefix.len() + scheme.map_or(0, |(scheme, _)| scheme.len() + 1);
        Ok(Secret { host, header, value, token_start, plain_http: requested.plain_http.unwrap_or(false) })
    }

    /// Says whether the secret goes to this host and port. `host` is a normalised name, or an address.
    pub fn is_for(&self, host: &str, port: u16) -> bool {
        self.host.matches_port(Some(port))
            && host.parse().map_or(self.host.matches_name(host), |address| self.host.matches_address(address))
    }

    /// Says whether a program that may reach the hosts in `allow` could reach this secret's host.
    pub fn is_reachable(&self, allow: &[EgressRule]) -> bool {
        allow.iter().any(|rule| match &self.host.host {
            HostPattern::Name(name) => rule.matches_name(name),
            HostPattern::Net(net) => rule.matches_address(net.addr()),
            HostPattern::Public | HostPattern::Suffix(_) => false,
        })
    }

    /// Returns the part of the header's value that must never be shown, which leaves out a scheme such as `Bearer`.
    pub fn token(&self) -> &[u8] {
        &self.value.as_bytes()[self.token_start..]
    }
}

/// Overwrites every secret's token in `bytes` with as many asterisks, so that lengths stay the same.
pub fn mask(secrets: &[Secret], bytes: &mut [u8]) {
    // All are found before any is overwritten, because one token may lie within another.
    let mut found = Vec::new();
    for token in secrets.iter().map(Secret::token) {
        found.extend(memchr::memmem::find_iter(bytes, token).map(|start| start..start + token.len()));
    }
    for range in found {
        bytes[range].fill(b'*');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(value: &str) -> Result<Secret, InvalidRequest> {
        prefixed("", value)
    }

    fn prefixed(prefix: &str, value: &str) -> Result<Secret, InvalidRequest> {
        Secret::new(
            &RequestedSecret {
                host: "a.test".into(),
                header: "Authorization".into(),
                value: value.into(),
                plain_http: None,
            },
            prefix,
        )
    }

    #[test]
    fn a_token_is_masked_with_or_without_its_scheme() {
        let mut text = *b"Bearer 0123456789, 0123456789, 012345678";
        mask(&[secret("Bearer 0123456789").unwrap()], &mut text);
        assert_eq!(&text, b"Bearer **********, **********, 012345678");
    }

    #[test]
    fn no_prefix_is_taken_for_part_of_the_token() {
        for (prefix, value) in [("", "Api-Key 0123456789"), ("", "token=0123456789"), ("key:", "0123456789")]
        {
            assert_eq!(prefixed(prefix, value).unwrap().token(), b"0123456789");
        }
    }

    #[test]
    fn no_description_shows_the_value() {
        let shown =
            secret("0123456789").map(|secret| format!("{secret:?} {}", serde_json::json!(secret))).unwrap();
        let error = secret("0123456789\r\nX: y").unwrap_err().message;
        assert!(shown.contains("a.test") && !(shown + &error).contains("0123"));
    }
}
