//! What Ollama's clients ask about the server and its models.

use std::time::{Duration, SystemTime};

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

use super::timestamp;
use crate::api::{Error, Fields, Listed, ModelStatus};
use crate::frontends::http::Service;
use crate::frontends::http::body::{Posted, joined, json_response};
use crate::frontends::http::failure::Failure;

/// Clients compare it with Ollama's releases to learn what they may send. This one brought `think`.
const API_VERSION: &str = "0.9.0";

pub async fn version() -> Response {
    json_response(&json!({"version": API_VERSION, "pilotlight": env!("CARGO_PKG_VERSION")}))
}

pub async fn tags(State(service): State<Service>) -> Result<Response, Failure> {
    let models = Value::from_iter(service.engine.models().await?.iter().map(entry));
    Ok(json_response(&json!({"models": models})))
}

pub async fn ps(State(service): State<Service>) -> Result<Response, Failure> {
    let (listed, status) = (service.engine.models().await?, service.status().await?);
    let loaded = status.models.iter().filter_map(|model| {
        let listed = listed.iter().find(|it| it.full_name == model.name)?;
        let place = json!({
            "size_vram": (listed.bytes as f64 * share_on_cards(model)) as u64,
            "expires_at": timestamp(expiry(model)),
            "context_length": model.context,
            "stages": model.stages,
        });
        Some(joined(entry(listed), place))
    });
    Ok(json_response(&json!({"models": Value::from_iter(loaded)})))
}

pub async fn show(State(service): State<Service>, mut posted: Posted) -> Result<Response, Failure> {
    let name = read_name(&mut posted.fields)?;
    let model = service.engine.describe(name).await?;
    let (family, template) = (&model.architecture, model.template.unwrap_or_default());
    // A template without tools gets a generic prompt for them.
    let mut capabilities = vec!["completion", "tools"];
    capabilities.extend(model.can_think.then_some("thinking"));
    let size = match model.parameters as f64 {
        count @ 1e9.. => format!("{:.1}B", count / 1e9),
        count => format!("{:.2}M", count / 1e6),
    };
    let from_header = json!({"family": family, "families": [family], "parameter_size": size});
    Ok(json_response(&json!({
        "template": template,
        "details": joined(details(&model.listed), from_header),
        "model_info": {
            "general.architecture": family,
            "general.parameter_count": model.parameters,
            format!("{family}.context_length"): model.trained_context,
        },
        "capabilities": capabilities,
        "modified_at": timestamp(model.listed.modified),
    })))
}

/// Older clients call the field `name`.
pub fn read_name(fields: &mut Fields) -> Result<Option<String>, Error> {
    Ok(fields.word("model")?.or(fields.word("name")?))
}

fn entry(model: &Listed) -> Value {
    let tag = if model.name.contains(':') {
        ""
    } else {
        ":latest"
    };
    let name = format!("{}{tag}", model.name);
    json!({
        "name": name,
        "model": name,
        "modified_at": timestamp(model.modified),
        "size": model.bytes,
        "digest": model.version,
        "details": details(model),
    })
}

/// Typed clients need every field, even those that only the file's header could fill.
fn details(model: &Listed) -> Value {
    json!({
        "parent_model": "",
        "format": "gguf",
        "family": "",
        "families": [],
        "parameter_size": "",
        "quantization_level": model.quant.as_deref().unwrap_or_default(),
    })
}

/// When the model leaves its cards. Ollama writes "never" as the longest time that Go can count.
fn expiry(model: &ModelStatus) -> SystemTime {
    let never = Duration::from_nanos(i64::MAX as u64);
    let left = model.sleeps_in.map_or(never, Duration::from_secs);
    SystemTime::now() + left.min(never)
}

fn share_on_cards(model: &ModelStatus) -> f64 {
    let stages = model.stages.iter();
    let all: usize = stages.clone().map(|stage| stage.layers).sum();
    let cards = stages.filter(|stage| stage.device.is_gpu());
    cards.map(|stage| stage.layers).sum::<usize>() as f64 / all.max(1) as f64
}
