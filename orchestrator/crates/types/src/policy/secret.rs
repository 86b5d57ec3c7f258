//! A header that the proxy adds to requests for one host.

use hyper::header::{HeaderName, HeaderValue};
use serde::Serialize;

use super::hosts::{Host, Rule};
use super::{InvalidRequest, RequestedSecret, quote};

/// A shorter one would be found, and masked, in innocent output.
const LENGTHS: std::ops::RangeInclusive<usize> = 8..=8192;

/// These say where a request goes and where it ends.
const FRAMING: [&str; 5] = ["host", "content-length", "transfer-encoding", "connection", "upgrade"];

/// Neither `Debug` nor `Serialize` shows the value.
#[derive(Debug, Clone, Serialize)]
pub struct Secret {
    pub host: Rule,
    #[serde(serialize_with = "as_text")]
    pub header: HeaderName,
    #[serde(skip)]
    pub value: HeaderValue,
    pub plain_http: bool,
    /// Where in the value the part that must never be shown starts.
    #[serde(skip)]
    token_start: usize,
}

fn as_text<S: serde::Serializer>(name: &HeaderName, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(name.as_str())
}

impl Secret {
    /// The header is `prefix`, which is no secret, and then the value.
    pub fn new(asked: &RequestedSecret, prefix: &str) -> Result<Secret, InvalidRequest> {
        let invalid = |problem: &str| {
            InvalidRequest::policy(format!("the secret for {} {problem}", quote(&asked.host)))
        };
        let host: Rule = asked.host.parse()?;
        if !matches!(&host.host, Host::Name(_))
            && !matches!(&host.host, Host::Net(net) if net.prefix_len() == net.max_prefix_len())
        {
            return Err(invalid("would go to many hosts; name one"));
        }
        let header = asked.header.parse::<HeaderName>().ok().filter(|name| !FRAMING.contains(&name.as_str()));
        let header =
            header.ok_or_else(|| invalid("has no usable `header`; name one such as Authorization"))?;
        let text = asked.value.trim();
        let value = HeaderValue::from_str(&format!("{prefix}{text}"))
            .ok()
            .filter(|_| text.is_ascii() && LENGTHS.contains(&text.len()));
        let mut value =
            value.ok_or_else(|| invalid("needs a value of 8 to 8192 printable ASCII characters"))?;
        value.set_sensitive(true);
        // A server may echo a value without its scheme, such as `Bearer ` or `token=`.
        let scheme = text
            .split_once([' ', '='])
            .filter(|(scheme, token)| scheme.len() <= 16 && LENGTHS.contains(&token.len()));
        let token_start = prefix.len() + scheme.map_or(0, |(scheme, _)| scheme.len() + 1);
        Ok(Secret { host, header, value, token_start, plain_http: asked.plain_http.unwrap_or(false) })
    }

    /// `host` is a name in its plain spelling, or an address.
    pub fn is_for(&self, host: &str, port: u16) -> bool {
        self.host.has_port(Some(port))
            && host.parse().map_or(self.host.has_name(host), |address| self.host.has_address(address))
    }

    /// Whether a program that may reach these hosts could have it sent.
    pub fn is_reachable(&self, allow: &[Rule]) -> bool {
        allow.iter().any(|rule| match &self.host.host {
            Host::Name(name) => rule.has_name(name),
            Host::Net(net) => rule.has_address(net.addr()),
            Host::Public | Host::Suffix(_) => false,
        })
    }

    pub fn token(&self) -> &[u8] {
        &self.value.as_bytes()[self.token_start..]
    }
}

/// Overwrites every token with as many asterisks, so that lengths still hold.
pub fn mask(secrets: &[Secret], bytes: &mut [u8]) {
    let places = |secret: &Secret| {
        let token = secret.token();
        memchr::memmem::find_iter(bytes, token).map(|start| start..start + token.len()).collect::<Vec<_>>()
    };
    // All are found first, since one token may lie within another.
    for place in secrets.iter().flat_map(places).collect::<Vec<_>>() {
        bytes[place].fill(b'*');
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn secret(value: &str) -> Result<Secret, InvalidRequest> {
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
        let refusal = secret("0123456789\r\nX: y").unwrap_err().message;
        assert!(shown.contains("a.test") && !(shown + &refusal).contains("0123"));
    }
}
