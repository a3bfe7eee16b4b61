//! `/api/chat` and `/api/generate`, as native requests.

use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

use super::writer::{Lines, Route};
use crate::api::{Error, Fields, seconds_with_units, wrong};
use crate::frontends::http::Service;
use crate::frontends::http::body::{Posted, json_response};
use crate::frontends::http::draft::{Draft, SAMPLING, inner, refuse};
use crate::frontends::http::failure::Failure;
use crate::frontends::http::reply::respond;

/// Options that tune Ollama's runner, or a sampler that is off, and leave an answer as it is.
const HARMLESS: &str = "num_keep num_batch num_gpu main_gpu num_thread numa low_vram f16_kv \
    vocab_only use_mmap use_mlock logits_all embedding_only penalize_newline mirostat_tau mirostat_eta";

pub async fn chat(State(service): State<Service>, posted: Posted) -> Result<Response, Failure> {
    let Posted { mut fields, bytes } = posted;
    let mut draft = Draft::new(&mut fields, bytes, true)?;
    let messages = fields.list("messages")?.unwrap_or_default();
    if messages.is_empty() && fields.take("prompt").is_some() {
        let message = "The route /api/chat takes \"messages\". Send a \"prompt\" to /api/generate.";
        return Err(Error::bad_request(message).into());
    }
    let is_empty = messages.is_empty();
    draft.set("messages", messages);
    draft.copy(&mut fields, &["tools", "tool_choice"]);
    answer(service, fields, draft, Route::Chat, is_empty).await
}

pub async fn generate(State(service): State<Service>, posted: Posted) -> Result<Response, Failure> {
    let Posted { mut fields, bytes } = posted;
    let mut draft = Draft::new(&mut fields, bytes, true)?;
    refuse(&mut fields, "template", "the config sets the template")?;
    refuse(&mut fields, "context", "a \"session\" keeps a conversation")?;
    let prompt = fields.text("prompt")?.unwrap_or_default();
    if prompt.is_empty() && fields.take("messages").is_some() {
        let message = "The route /api/generate takes a \"prompt\". Send \"messages\" to /api/chat.";
        return Err(Error::bad_request(message).into());
    }
    let is_empty = prompt.is_empty();
    draft.set(if fields.flag("raw")? { "raw" } else { "prompt" }, prompt);
    draft.copy(&mut fields, &["system"]);
    answer(service, fields, draft, Route::Generate, is_empty).await
}

/// An empty request only loads its model, or lets its cards sleep again.
async fn answer(
    service: Service,
    mut fields: Fields,
    mut draft: Draft,
    route: Route,
    is_empty: bool,
) -> Result<Response, Failure> {
    read_options(inner(&mut fields, "options")?, &mut draft)?;
    for (names, remedy) in [
        (&SAMPLING[..], "Put it in \"options\""),
        (
            &["max_tokens", "num_predict"],
            "Put \"num_predict\" in \"options\"",
        ),
        (&["response_format", "schema"], "Use \"format\""),
        (
            &["tools", "system"],
            "Send \"tools\" to /api/chat, and there make \"system\" a message",
        ),
    ] {
        draft.note_misplaced(&mut fields, names, remedy);
    }
    draft.read_think("think", fields.take("think"))?;
    draft.set("schema", read_format(&mut fields)?);
    let keep_alive = read_keep_alive(&mut fields)?;
    draft.note_unread(fields);
    let (engine, model) = (&service.engine, draft.model.clone());
    let name = match &model {
        Some(name) => name.clone(),
        None => engine.model(None).await?.name,
    };
    let unloads = keep_alive.is_some_and(|time| time.is_zero());
    match keep_alive {
        Some(time) if service.rules().keep_awake || unloads => {
            engine.keep_awake(model, time).await?
        }
        Some(_) => draft.notes.push(
            "The field \"keep_alive\" had no effect, since http.keep_awake is false in the config."
                .into(),
        ),
        None => {}
    }
    let lines = Lines::new(route, name);
    if !is_empty {
        return respond(service, draft, lines).await;
    }
    let reason = if unloads {
        draft.notes.push(
            "The model's cards sleep once they have been idle for devices.idle_after, and not at once."
                .into(),
        );
        "unload"
    } else {
        service.load(draft.model).await?;
        "load"
    };
    draft.notes.iter().for_each(|note| service.notes.tell(note));
    Ok(json_response(&lines.without_answer(reason, &draft.notes)))
}

fn read_options(mut options: Fields, draft: &mut Draft) -> Result<(), Error> {
    draft.read_sampling(&mut options);
    let limit = options.whole("num_predict", -2..=u32::MAX.into())?;
    let limit = limit.filter(|limit| *limit > 0);
    draft.set("max_tokens", limit.map(|limit| limit as u64));
    if options.take("num_ctx").is_some() {
        draft.notes.push(
            "The option \"num_ctx\" had no effect: the context setting in Pilotlight's config holds for every request."
                .into(),
        );
    }
    let is_unknown = |name: &&str| !HARMLESS.split(' ').any(|harmless| harmless == *name);
    draft.pass_over_all(options.unread().filter(is_unknown));
    Ok(())
}

fn read_format(fields: &mut Fields) -> Result<Option<Value>, Error> {
    let Some(format) = fields.take("format") else {
        return Ok(None);
    };
    let schema = match format.as_str().map(str::trim) {
        Some("") => return Ok(None),
        Some(word) if word.eq_ignore_ascii_case("json") => json!({"type": "object"}),
        Some(text) => text.parse().unwrap_or_default(),
        None => format.clone(),
    };
    match schema.is_object() {
        true => Ok(Some(schema)),
        false => Err(wrong("format", &format, "\"json\" or a JSON Schema object")),
    }
}

/// Seconds, or a time such as `5m`. A negative one is for ever.
fn read_keep_alive(fields: &mut Fields) -> Result<Option<Duration>, Error> {
    let Some(text) = fields.word("keep_alive")? else {
        return Ok(None);
    };
    let size = text.strip_prefix('-').unwrap_or(&text).to_lowercase();
    // The reader of units recurses once for each.
    let with_units = || (size.len() < 64).then(|| seconds_with_units(&size))?;
    let seconds = size.parse::<f64>().ok().or_else(with_units);
    match seconds.filter(|seconds| *seconds >= 0.0) {
        Some(seconds) if seconds > 0.0 && text.starts_with('-') => Ok(Some(Duration::MAX)),
        Some(seconds) => Ok(Some(
            Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
        )),
        None => {
            let wanted = "seconds, a time such as \"10m\", or -1 for ever";
            Err(wrong("keep_alive", &text.into(), wanted))
        }
    }
}
