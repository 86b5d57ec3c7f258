//! A header that the proxy adds to requests for one host.

use hyper::header::{HeaderName, HeaderValue};
use serde::Serialize;

use super::hosts::{Host, Rule};
use super::{Invalid, RequestedSecret, quote};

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
}

fn as_text<S: serde::Serializer>(name: &HeaderName, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(name.as_str())
}

impl Secret {
    pub fn new(asked: &RequestedSecret) -> Result<Secret, Invalid> {
        let invalid =
            |problem: &str| Invalid::policy(format!("the secret for {} {problem}", quote(&asked.host)));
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
        let value =
            HeaderValue::from_str(text).ok().filter(|_| text.is_ascii() && LENGTHS.contains(&text.len()));
        let mut value =
            value.ok_or_else(|| invalid("needs a value of 8 to 8192 printable ASCII characters"))?;
        value.set_sensitive(true);
        Ok(Secret { host, header, value, plain_http: asked.plain_http.unwrap_or(false) })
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

    /// What must never be shown: the value, less a scheme such as `Bearer`.
    pub fn token(&self) -> &[u8] {
        let value = self.value.as_bytes();
        let scheme = value
            .iter()
            .position(|&byte| byte == b' ')
            .filter(|&end| value[..end].iter().all(u8::is_ascii_alphabetic));
        scheme.map(|end| &value[end + 1..]).filter(|token| LENGTHS.contains(&token.len())).unwrap_or(value)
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

    pub fn secret(value: &str) -> Result<Secret, Invalid> {
        Secret::new(&RequestedSecret {
            host: "a.test".into(),
            header: "Authorization".into(),
            value: value.into(),
            plain_http: None,
        })
    }

    #[test]
    fn a_token_is_masked_with_or_without_its_scheme() {
        let mut text = *b"Bearer 0123456789, 0123456789, 012345678";
        mask(&[secret("Bearer 0123456789").unwrap()], &mut text);
        assert_eq!(&text, b"Bearer **********, **********, 012345678");
    }

    #[test]
    fn no_description_shows_the_value() {
        let shown =
            secret("0123456789").map(|secret| format!("{secret:?} {}", serde_json::json!(secret))).unwrap();
        let refusal = secret("0123456789\r\nX: y").unwrap_err().message;
        assert!(shown.contains("a.test") && !(shown + &refusal).contains("0123"));
    }
}
