//! HTTP: the APIs of Ollama and of OpenAI, as translations of the native requests and events,
//! and the page, health and metrics.

mod body;
mod draft;
mod failure;
mod guard;
mod health;
mod metrics;
mod notes;
mod ollama;
mod openai;
mod page;
mod reply;
mod routes;
mod server;

use std::sync::Arc;

use serde_json::{Map, json};

use crate::actors::{Client, Engine, FrontEnd, Reach};
use crate::api::{Error, Event, Request, Status};
use crate::config::Http;
use crate::host::systemd;
use guard::{Guard, SetupError};
use notes::NoteLog;

const NAME: &str = "http";

/// What every handler is given.
#[derive(Clone)]
struct Service {
    engine: Engine,
    notes: Arc<NoteLog>,
    keep_awake: bool,
}

/// Nothing, unless systemd has passed a port or the config has an address to listen on.
pub fn front_end(config: &Http) -> Result<Option<FrontEnd>, SetupError> {
    let passed = systemd::tcp_socket().and_then(|socket| socket.local_addr().ok());
    let Some(address) = passed.or(config.listen) else {
        return Ok(None);
    };
    let (guard, keep_awake) = (Arc::new(Guard::new(config, address)?), config.keep_awake);
    Ok(Some(FrontEnd::new(NAME, move |engine| {
        let service = Service {
            engine,
            notes: Arc::default(),
            keep_awake,
        };
        server::serve(address, Arc::clone(&guard), service)
    })))
}

impl Service {
    fn client(&self) -> Client {
        Client::new(self.engine.clone(), Reach::Own)
    }

    /// Only work wakes a card and brings the weights to it, so this has one token read.
    async fn load(&self, model: Option<String>) -> Result<(), Error> {
        let fields = [
            ("model", json!(model)),
            ("raw", json!([0])),
            ("max_tokens", json!(0)),
        ];
        let fields = fields.map(|(name, value)| (name.to_owned(), value));
        let request = Request::from_fields(Map::from_iter(fields), 0);
        match self.client().submit(None, request).next().await {
            Some(Event::Done(_)) => Ok(()),
            Some(Event::Error(error)) => Err(error),
            _ => Err(Error::interrupted()),
        }
    }

    async fn status(&self) -> Result<Status, Error> {
        match self.client().submit(None, Ok(Request::Status)).next().await {
            Some(Event::Status(status)) => Ok(status),
            Some(Event::Error(error)) => Err(error),
            _ => Err(Error::interrupted()),
        }
    }
}
