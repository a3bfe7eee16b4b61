//! The `[mqtt]` settings. Each error goes on from "The setting X is wrong:".

use std::fmt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::{DiscoveryPrefix, Node, ReplyFilter};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mqtt {
    pub url: Option<Broker>,
    pub(super) username: Option<String>,
    pub password: Option<Password>,
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub node: Option<Node>,
    pub pool: Option<Node>,
    pub reply_topics: Vec<ReplyFilter>,
    pub(super) discovery: Option<bool>,
    pub(super) discovery_prefix: DiscoveryPrefix,
}

impl Mqtt {
    /// Unless discovery is off.
    pub fn discovery_prefix(&self) -> Option<&str> {
        (self.discovery != Some(false)).then_some(&self.discovery_prefix.0)
    }

    /// The key's, or else the URL's.
    pub fn username(&self) -> Option<&str> {
        let in_url = || self.url.as_ref()?.username.as_deref();
        self.username
            .as_deref()
            .or_else(in_url)
            .filter(|name| !name.is_empty())
    }
}

/// Neither printed nor serialized.
#[derive(Clone, PartialEq, Serialize)]
pub struct Password {
    #[serde(skip)]
    text: String,
}

impl Password {
    pub fn reveal(&self) -> &str {
        &self.text
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

impl<'de> Deserialize<'de> for Password {
    /// Serde's own error would quote the value.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)
            .map_err(|_| D::Error::custom("put quotes around it"))?;
        Ok(Self { text })
    }
}

/// The address of an MQTT broker. It is displayed without its login.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Broker {
    pub tls: bool,
    pub host: String,
    pub port: u16,
    username: Option<String>,
    pub password: Option<Password>,
}

impl TryFrom<String> for Broker {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        const ADVICE: &str =
            "write it as mqtt://HOST or mqtt://HOST:PORT, or with mqtts:// for TLS";
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("mqtt", url.trim()));
        let tls = match &*scheme.to_lowercase() {
            "mqtt" | "tcp" => false,
            "mqtts" | "ssl" | "tls" => true,
            _ => return Err(ADVICE),
        };
        // At the last, since people do not escape the @ in a password.
        let (login, address) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (username, password) = login.split_once(':').unwrap_or((login, ""));
        let address = address.trim_end_matches('/');
        let (host, port) = match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
            Some((host, port)) => (host, port.parse().map_err(|_| ADVICE)?),
            None => (address, if tls { 8883 } else { 1883 }),
        };
        let host = host.trim_start_matches('[').trim_end_matches(']');
        if host.is_empty() || host.contains(['/', ' ']) || port == 0 {
            return Err(ADVICE);
        }
        Ok(Self {
            tls,
            host: host.to_lowercase(),
            port,
            username: unescape(username),
            password: unescape(password).map(|text| Password { text }),
        })
    }
}

/// Text that is not validly escaped is taken as typed.
fn unescape(text: &str) -> Option<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Some(decoded.unwrap_or(text.into()).into_owned()).filter(|text| !text.is_empty())
}

impl fmt::Display for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        let scheme = if self.tls { "mqtts" } else { "mqtt" };
        if host.contains(':') {
            write!(f, "{scheme}://[{host}]:{port}")
        } else {
            write!(f, "{scheme}://{host}:{port}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_in_the_url_is_read_as_typed_and_never_shown() {
        for (url, password, shown) in [
            ("MQTTS://Ann:p@S:s/w@Hub/", "p@S:s/w", "mqtts://hub:8883"),
            ("Ann:p%40S%@[::1]:99", "p@S%", "mqtt://[::1]:99"),
        ] {
            let broker = Broker::try_from(url.to_owned()).unwrap();
            assert_eq!(broker.username.as_deref(), Some("Ann"));
            assert_eq!(broker.password.as_ref().unwrap().reveal(), password);
            assert_eq!(broker.to_string(), shown);
            assert!(!format!("{broker:?}").contains(password));
        }
    }
}
