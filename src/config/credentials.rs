//! Secrets that systemd hands over as files, with `LoadCredential=`.

use std::path::{Path, PathBuf};

use super::{Config, paths};

/// The file of the credential with this name, if the service has one.
pub fn credential(name: &str) -> Option<PathBuf> {
    let folder = paths::from_env("CREDENTIALS_DIRECTORY")?;
    let path = folder.join(Path::new(name).file_name().filter(|file| *file == name)?);
    path.is_file().then_some(path)
}

impl Config {
    /// Credentials stand in for what the config leaves out.
    pub(super) fn with_credentials(mut self) -> Self {
        let (http, mqtt) = (&mut self.http, &mut self.mqtt);
        let in_url = mqtt.url.as_ref().is_some_and(|url| url.password.is_some());
        let has_password = mqtt.password.is_some() || in_url;
        for (name, file, is_given) in [
            (
                "http-api-key",
                &mut http.api_key_file,
                http.api_key.is_some(),
            ),
            ("mqtt-password", &mut mqtt.password_file, has_password),
            ("mqtt-ca", &mut mqtt.ca_file, false),
            ("mqtt-cert", &mut mqtt.cert_file, false),
            ("mqtt-key", &mut mqtt.key_file, false),
        ] {
            if file.is_none() && !is_given {
                *file = credential(name);
            }
        }
        self
    }
}
