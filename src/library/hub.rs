//! Requests to the Hugging Face Hub: its address, the token, redirects, refusals and retries.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, thread};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{HeaderValue, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::error::{PullError, StoreError};
use super::name::Repo;
use super::progress::{Progress, Report};
use super::pull::PullTerms;
use crate::api::excerpt;
use crate::config;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_STALL_SECONDS: u64 = 30;
const MAX_REDIRECTS: usize = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// Few, so that a machine with no network hears so at once.
const QUICK_RETRIES: u32 = 3;
const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'_')
    .remove(b'.');

/// One repo on the Hub, or on the mirror that `HF_ENDPOINT` names.
#[derive(Clone)]
pub struct Hub {
    pub repo: Repo,
    agent: Agent,
    /// With no '/' at its end.
    endpoint: String,
    origin: Uri,
    authorization: Option<HeaderValue>,
    stop: Arc<AtomicBool>,
}

/// A successful answer, and where the redirects led.
pub struct Answer {
    pub uri: Uri,
    pub response: Response<Body>,
}

/// How one attempt failed.
pub enum Failure {
    /// Another attempt may work, after the pause that the server asked for, if it did.
    Passing(String, Option<Duration>),
    Lasting(PullError),
}

/// Counts failed attempts, and pauses longer after each.
pub struct Retries {
    failures: u32,
    limit: u32,
}

impl Hub {
    pub fn from_env(repo: Repo) -> Result<Self, PullError> {
        let wrong = |variable, wanted| PullError::Environment { variable, wanted };
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let origin = (endpoint.parse().ok().filter(is_web_address))
            .ok_or(wrong("HF_ENDPOINT", "an http:// or https:// address"))?;
        let authorization = token()?
            .map(|token| HeaderValue::from_str(&format!("Bearer {token}")))
            .transpose()
            .map_err(|_| wrong("HF_TOKEN", "a token on one line"))?;
        let stall = match variable("HF_HUB_DOWNLOAD_TIMEOUT").map(|text| text.parse::<u32>()) {
            None => DEFAULT_STALL_SECONDS,
            Some(Ok(seconds @ 1..)) => seconds.into(),
            Some(_) => return Err(wrong("HF_HUB_DOWNLOAD_TIMEOUT", "a number of seconds")),
        };
        Ok(Self {
            repo,
            agent: agent(Duration::from_secs(stall)),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            origin,
            authorization,
            stop: Arc::default(),
        })
    }

    pub fn on(mut self, terms: &PullTerms) -> Result<Self, PullError> {
        if let Some(token) = &terms.token {
            let header = HeaderValue::from_str(&format!("Bearer {}", token.0));
            self.authorization = Some(header.map_err(|_| PullError::Environment {
                variable: "HF_TOKEN",
                wanted: "a token on one line",
            })?);
        }
        self.stop = Arc::clone(&terms.stop);
        Ok(self)
    }

    pub fn check_wanted(&self) -> Result<(), PullError> {
        match self.stop.load(Ordering::Relaxed) {
            true => Err(PullError::Stopped),
            false => Ok(()),
        }
    }

    pub fn listing_url(&self) -> String {
        let Self { endpoint, repo, .. } = self;
        format!("{endpoint}/api/models/{repo}/tree/main?recursive=true&expand=false")
    }

    pub fn file_url(&self, path: &str) -> String {
        let path = utf8_percent_encode(path, ESCAPED_IN_PATHS);
        format!("{}/{}/resolve/main/{path}", self.endpoint, self.repo)
    }

    /// Asks for what `url` holds from byte `start` on. The server may send all of it instead.
    pub fn get(&self, url: &str, start: u64) -> Result<Answer, Failure> {
        self.check_wanted()?;
        let mut uri = self.resolve(&self.origin, url)?;
        // Redirects are followed here, since ureq would pass the token to another port.
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.agent.get(&uri);
            if let Some(value) = self.authorization.as_ref().filter(|_| self.is_hub(&uri)) {
                request = request.header("Authorization", value);
            }
            if start > 0 {
                request = request.header("Range", format!("bytes={start}-"));
            }
            let response = request.call().map_err(Failure::passing)?;
            let answer = Answer { uri, response };
            let status = answer.response.status();
            match answer.header("location") {
                Some(next) if status.is_redirection() => uri = self.resolve(&answer.uri, next)?,
                // Nothing that is asked for is a page. Proxies and maintenance send them as 200.
                _ if status.is_success() && answer.is_web_page() => {
                    return Err(Failure::passing("a web page came in its place"));
                }
                _ if status.is_success() => return Ok(answer),
                _ if status == StatusCode::RANGE_NOT_SATISFIABLE && start > 0 => {
                    return self.get(url, 0);
                }
                _ => return Err(self.refusal(&answer)),
            }
        }
        Err(self.bad_answer("its redirects go in circles").into())
    }

    /// All that `url` holds, or the first `limit` bytes and one more.
    pub fn read(
        &self,
        url: &str,
        what: &str,
        limit: u64,
        report: Report,
    ) -> Result<(Answer, Vec<u8>), PullError> {
        let attempt = || {
            let mut answer = self.get(url, 0)?;
            let mut bytes = Vec::new();
            let body = answer.response.body_mut().as_reader();
            let read = body.take(limit + 1).read_to_end(&mut bytes);
            read.map_err(Failure::passing)?;
            Ok((answer, bytes))
        };
        let mut retries = Retries::new(QUICK_RETRIES);
        loop {
            match attempt() {
                Ok(read) => return Ok(read),
                Err(failure) => retries.pause(self, what, failure, report)?,
            }
        }
    }

    /// The address that `link` means on the page at `base`.
    pub fn resolve(&self, base: &Uri, link: &str) -> Result<Uri, PullError> {
        let scheme = base.scheme_str().unwrap_or("https");
        let authority = base.authority().map_or("", |authority| authority.as_str());
        let address = match link.as_bytes() {
            [b'/', b'/', ..] => format!("{scheme}:{link}"),
            [b'/', ..] => format!("{scheme}://{authority}{link}"),
            _ => link.to_owned(),
        };
        match address.parse().ok().filter(is_web_address) {
            Some(uri) if scheme == "https" && uri.scheme_str() != Some("https") => {
                Err(self.bad_answer("it leads from https to plain http"))
            }
            Some(uri) => Ok(uri),
            None => Err(self.bad_answer(format!("it leads to {:?}", excerpt(link)))),
        }
    }

    pub fn bad_answer(&self, why: impl ToString) -> PullError {
        PullError::BadAnswer {
            host: self.host(),
            why: why.to_string(),
        }
    }

    fn refusal(&self, answer: &Answer) -> Failure {
        let (repo, host) = (self.repo.to_string(), self.host());
        let status = answer.response.status();
        let said = answer.header("x-error-message").unwrap_or_default();
        let cause = match said {
            "" => format!("it answered {status}"),
            said => format!("it answered {status} ({})", excerpt(said)),
        };
        Failure::Lasting(match (status.as_u16(), answer.header("x-error-code")) {
            (408 | 429 | 500.., _) => {
                let seconds = answer
                    .header("retry-after")
                    .and_then(|text| text.parse().ok());
                return Failure::Passing(cause, seconds.map(Duration::from_secs));
            }
            // A link to the file store can expire, and the next attempt gets a new one.
            _ if !self.is_hub(&answer.uri) => return Failure::passing(cause),
            (_, Some("GatedRepo")) => PullError::Gated {
                page: format!("{DEFAULT_ENDPOINT}/{repo}"),
                repo,
            },
            (401, _) if self.authorization.is_some() && said.starts_with("Invalid credentials") => {
                PullError::BadToken { host }
            }
            // The Hub answers 401 for a repo that does not exist, to keep private names secret.
            (_, Some("RepoNotFound")) | (401 | 404, None) => PullError::NoRepo { repo, host },
            _ => self.bad_answer(format!("for {repo} {cause}")),
        })
    }

    fn is_hub(&self, uri: &Uri) -> bool {
        uri.scheme() == self.origin.scheme() && uri.authority() == self.origin.authority()
    }

    fn host(&self) -> String {
        self.origin.host().unwrap_or_default().to_owned()
    }
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    fn is_web_page(&self) -> bool {
        let kind = self.header("content-type").unwrap_or_default();
        kind.to_ascii_lowercase().starts_with("text/html")
    }
}

impl Retries {
    pub fn new(limit: u32) -> Self {
        Self { failures: 0, limit }
    }

    /// Waits until the next attempt is due, or gives the error to end with.
    pub fn pause(
        &mut self,
        hub: &Hub,
        what: &str,
        failure: Failure,
        report: Report,
    ) -> Result<(), PullError> {
        let (cause, asked) = match failure {
            Failure::Passing(cause, asked) => (cause, asked),
            Failure::Lasting(error) => return Err(error),
        };
        if self.failures == self.limit {
            let (what, host) = (what.to_owned(), hub.host());
            return Err(PullError::Network { what, host, cause });
        }
        let note = format!("Fetching {what} failed: {cause}. Trying again.");
        report(Progress::Note(&note));
        let pause = asked.unwrap_or(FIRST_PAUSE * (1 << self.failures));
        thread::sleep(pause.min(MAX_PAUSE));
        self.failures += 1;
        Ok(())
    }
}

impl Failure {
    pub fn passing(cause: impl ToString) -> Self {
        let cause = cause.to_string();
        Self::Passing(cause.trim_start_matches("io: ").to_owned(), None)
    }
}

impl From<PullError> for Failure {
    fn from(error: PullError) -> Self {
        Self::Lasting(error)
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::Lasting(error.into())
    }
}

/// ureq reads the proxy variables, and the platform verifier the certificate variables.
fn agent(stall: Duration) -> Agent {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is far lighter to build"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(provider));
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("pilotlight/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(stall))
        .timeout_connect(Some(stall))
        .timeout_per_read(Some(stall))
        .timeout_per_write(Some(stall))
        .build()
        .new_agent()
}

fn token() -> Result<Option<String>, PullError> {
    let (None, Some(file)) = (variable("HF_TOKEN"), config::credential("hf-token")) else {
        return Ok(variable("HF_TOKEN"));
    };
    let text = config::read_text(&file).map_err(|_| PullError::Environment {
        variable: "The credential hf-token",
        wanted: "a token on one line",
    })?;
    Ok(Some(text.trim().to_owned()).filter(|token| !token.is_empty()))
}

/// Whether this process downloads from `address`, or with none from the Hub itself.
pub fn is_endpoint(address: Option<&str>) -> bool {
    let address = address.unwrap_or(DEFAULT_ENDPOINT);
    let own = variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
    (own.trim_end_matches('/')).eq_ignore_ascii_case(address.trim_end_matches('/'))
}

fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn is_web_address(uri: &Uri) -> bool {
    matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some()
}
