//! What a client asks for, and how it is read from a line or a message.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::fields::{Fields, wrong};
use super::{Bytes, Chat, Code, Error, Message, Role, did_you_mean, excerpt};

/// The longest request, on any front end.
pub const MAX_REQUEST_BYTES: usize = 4 << 20;
const MAX_ID_BYTES: usize = 256;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_TIMEOUT_SECONDS: f32 = 604_800.0;

/// The client's own name for a request, a string or a number, echoed on each event.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RequestId(Value);

/// A line or message as a front end needs it: how to reply, even if the request is wrong.
#[derive(Debug)]
pub struct Envelope {
    pub id: Option<RequestId>,
    /// The MQTT topic to reply on.
    pub reply_to: Option<String>,
    /// It was plain text, not JSON.
    pub plain: bool,
    pub request: Result<Request, Error>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Generate(Box<Generate>),
    Render {
        model: Option<String>,
        input: Input,
    },
    Score {
        model: Option<String>,
        input: Input,
    },
    Status,
    /// Ends the request that has this envelope's id.
    Cancel,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Generate {
    pub model: Option<String>,
    pub input: Input,
    pub stream: bool,
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    pub priority: Priority,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    Chat(Chat),
    /// Text with no template. Its author plays the template's part, so control tokens count.
    Text(String),
    Tokens(Vec<u32>),
}

/// The sampler's settings, with llama.cpp's meanings and defaults.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    /// Random if absent.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            seed: None,
        }
    }
}

/// Ordered so that the most urgent sorts first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    High,
    #[default]
    Normal,
    Low,
}

impl Envelope {
    /// Reads one request. Text that does not start with `{` is a prompt. Blank input is nothing.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(bytes)
            .trim_ascii();
        let plain = *bytes.first()? != b'{';
        let mut envelope = Self {
            id: None,
            reply_to: None,
            plain,
            request: Ok(Request::Status),
        };
        envelope.request = envelope.read(bytes);
        Some(envelope)
    }

    fn read(&mut self, bytes: &[u8]) -> Result<Request, Error> {
        if bytes.len() > MAX_REQUEST_BYTES {
            self.read_address_of_cut_json(&bytes[..MAX_REQUEST_BYTES]);
            let limit = Bytes(MAX_REQUEST_BYTES as u64);
            let message =
                format!("The request is longer than the limit of {limit}. Send less text.");
            return Err(Error::new(Code::TooLarge, message));
        }
        let text = str::from_utf8(bytes).map_err(|error| {
            Error::bad_request(format!(
                "The request is not UTF-8 text: byte {} is wrong. Save or send it as UTF-8.",
                error.valid_up_to() + 1
            ))
        })?;
        let mut fields = Fields::new(if self.plain {
            Map::from_iter([("prompt".to_owned(), text.into())])
        } else {
            serde_json::from_str(text).map_err(|error| {
                self.read_address_of_cut_json(bytes);
                not_json(text, &error)
            })?
        });
        self.read_address(&mut fields)?;
        let request = read_request(&mut fields)?;
        if request == Request::Cancel && self.id.is_none() {
            return Err(Error::bad_request(
                "A cancel needs the \"id\" of the request to end.",
            ));
        }
        fields.finish()?;
        Ok(request)
    }

    fn read_address(&mut self, fields: &mut Fields) -> Result<(), Error> {
        let reply_to = fields.word("reply_to");
        self.reply_to = reply_to.clone().unwrap_or_default();
        self.id = match fields.take("id") {
            None => None,
            Some(id @ Value::Number(_)) => Some(RequestId(id)),
            Some(Value::String(id)) if id.len() <= MAX_ID_BYTES => Some(RequestId(id.into())),
            Some(other) => {
                return Err(wrong(
                    "id",
                    &other,
                    &format!("a number, or text of up to {MAX_ID_BYTES} bytes"),
                ));
            }
        };
        reply_to.map(drop)
    }

    /// Finds `id` and `reply_to` in the readable start of broken JSON, so that the error reaches
    /// the client that waits for it.
    fn read_address_of_cut_json(&mut self, bytes: &[u8]) {
        struct Address<'a>(&'a mut Map<String, Value>);

        impl<'de> serde::de::Visitor<'de> for Address<'_> {
            type Value = ();

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: serde::de::MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
                while let Some(key) = map.next_key::<String>()? {
                    if key == "id" || key == "reply_to" {
                        self.0.insert(key, map.next_value()?);
                    } else {
                        map.next_value::<serde::de::IgnoredAny>()?;
                    }
                }
                Ok(())
            }
        }

        let mut found = Map::new();
        let mut json = serde_json::Deserializer::from_slice(bytes);
        // Both are expected to fail; the caller has the better error.
        let _ = serde::Deserializer::deserialize_map(&mut json, Address(&mut found));
        let _ = self.read_address(&mut Fields::new(found));
    }
}

fn not_json(text: &str, error: &serde_json::Error) -> Error {
    let remedy = if text[1..].trim_start().starts_with('\'') {
        "It looks like a Python dictionary: in a Home Assistant template, add | to_json."
    } else if error.is_eof() {
        "It ends too soon: send the whole object, and on the socket keep it on one line."
    } else {
        "Send one JSON object, or plain text that does not start with a brace."
    };
    Error::bad_request(format!(
        "The request starts with a brace but is not JSON: {error}. {remedy}"
    ))
}

fn read_request(fields: &mut Fields) -> Result<Request, Error> {
    Ok(
        match fields.word("op")?.map(|op| op.to_lowercase()).as_deref() {
            None => Request::Generate(Box::new(read_generate(fields)?)),
            Some("status") => Request::Status,
            Some("cancel") => Request::Cancel,
            Some("score") => Request::Score {
                model: fields.word("model")?,
                input: read_input(fields)?,
            },
            Some("render") => {
                let (model, mut input) = (fields.word("model")?, read_input(fields)?);
                if let Input::Chat(chat) = &mut input {
                    chat.tools = fields.list("tools")?.unwrap_or_default();
                }
                Request::Render { model, input }
            }
            Some(other) => {
                let ops = ["status", "cancel", "render", "score"];
                return Err(Error::bad_request(format!(
                    "There is no op \"{}\".{} Use one of {}, or leave it out to ask a question.",
                    excerpt(other),
                    did_you_mean(other, ops),
                    ops.join(", ")
                )));
            }
        },
    )
}

fn read_generate(fields: &mut Fields) -> Result<Generate, Error> {
    const ANY_COUNT: std::ops::RangeInclusive<i128> = -1..=u32::MAX as i128;
    let defaults = Sampling::default();
    // As in llama.cpp, -1 means no limit, or a random seed.
    let count = |n: i128| usize::try_from(n).ok();
    let generate = Generate {
        model: fields.word("model")?,
        input: read_input(fields)?,
        stream: fields.flag("stream")?,
        max_tokens: fields.whole("max_tokens", ANY_COUNT)?.and_then(count),
        sampling: Sampling {
            temperature: fields
                .number("temperature", 0.0..=100.0)?
                .unwrap_or(defaults.temperature),
            top_k: fields
                .whole("top_k", ANY_COUNT)?
                .map_or(defaults.top_k, |k| count(k).unwrap_or(0)),
            top_p: fields.number("top_p", 0.0..=1.0)?.unwrap_or(defaults.top_p),
            min_p: fields.number("min_p", 0.0..=1.0)?.unwrap_or(defaults.min_p),
            repeat_penalty: fields
                .number("repeat_penalty", 0.01..=100.0)?
                .unwrap_or(defaults.repeat_penalty),
            seed: fields
                .whole("seed", -1..=u64::MAX.into())?
                .and_then(|n| n.try_into().ok()),
        },
        stop: read_stops(fields)?,
        ignore_eos: fields.flag("ignore_eos")?,
        priority: match fields
            .word("priority")?
            .map(|word| word.to_lowercase())
            .as_deref()
        {
            Some("high") => Priority::High,
            None | Some("normal") => Priority::Normal,
            Some("low") => Priority::Low,
            Some(other) => return Err(wrong("priority", &other.into(), "high, normal or low")),
        },
        timeout: fields
            .number("timeout", 0.001..=MAX_TIMEOUT_SECONDS)?
            .map(Duration::from_secs_f32),
    };
    refuse_unsupported(fields)?;
    Ok(generate)
}

fn refuse_unsupported(fields: &mut Fields) -> Result<(), Error> {
    let asked = |value: Value| value != Value::Array(Vec::new()) && value != "";
    let named = ["schema", "choices", "tools", "session"]
        .into_iter()
        .find(|name| fields.take(name).is_some_and(asked));
    match named.or(fields.flag("think")?.then_some("think")) {
        None => Ok(()),
        Some(name) => Err(Error::bad_request(format!(
            "This version of Pilotlight cannot honour \"{name}\". Leave it out."
        ))),
    }
}

fn read_input(fields: &mut Fields) -> Result<Input, Error> {
    let system = fields.text("system")?.filter(|text| !text.is_empty());
    let turns = match (
        fields.text("prompt")?,
        fields.list("messages")?,
        fields.take("raw"),
    ) {
        (Some(prompt), None, None) if prompt.trim().is_empty() => Vec::new(),
        (Some(prompt), None, None) => vec![Message::new(Role::User, prompt)],
        (None, Some(messages), None) => {
            let messages = messages.into_iter().enumerate();
            messages
                .map(|(index, json)| Message::from_json(index, json))
                .collect::<Result<_, _>>()?
        }
        (None, None, Some(raw)) if system.is_none() => return read_raw(raw),
        (None, None, Some(_)) => {
            return Err(Error::bad_request(
                "A \"raw\" request has no template, so it has no place for \"system\". Use \"prompt\".",
            ));
        }
        _ => {
            return Err(Error::bad_request(
                "A request needs exactly one of \"prompt\", \"messages\" and \"raw\".",
            ));
        }
    };
    if turns.is_empty() {
        return Err(Error::bad_request(
            "The prompt is empty. Send some text to answer.",
        ));
    }
    let system = system.map(|text| Message::new(Role::System, text));
    Ok(Input::Chat(Chat {
        messages: system.into_iter().chain(turns).collect(),
        tools: Vec::new(),
    }))
}

fn read_raw(raw: Value) -> Result<Input, Error> {
    let id = |value: &Value| {
        let id = value
            .as_f64()
            .filter(|id| id.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(id));
        id.map(|id| id as u32).ok_or_else(|| {
            Error::bad_request(format!(
                "The list in \"raw\" holds {}, which is no token id. Send whole numbers from 0 up.",
                excerpt(&value.to_string())
            ))
        })
    };
    match raw {
        Value::String(text) => Ok(Input::Text(text)),
        Value::Array(ids) => ids
            .iter()
            .map(id)
            .collect::<Result<_, _>>()
            .map(Input::Tokens),
        other => Err(wrong("raw", &other, "text or a list of token ids")),
    }
}

fn read_stops(fields: &mut Fields) -> Result<Vec<String>, Error> {
    let Some(value) = fields.take("stop") else {
        return Ok(Vec::new());
    };
    let items = value
        .as_array()
        .map_or(std::slice::from_ref(&value), Vec::as_slice);
    let stops: Option<Vec<&str>> = items.iter().map(Value::as_str).collect();
    let stops = stops.ok_or_else(|| wrong("stop", &value, "text or a list of texts"))?;
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        let message = format!(
            "A request may have {MAX_STOPS} stop strings of {MAX_STOP_BYTES} bytes each. Send fewer or shorter ones."
        );
        return Err(Error::new(Code::TooLarge, message));
    }
    Ok(stops
        .into_iter()
        .filter(|stop| !stop.is_empty())
        .map(str::to_owned)
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn generate(text: &str) -> Generate {
        match Envelope::parse(text.as_bytes()).unwrap().request.unwrap() {
            Request::Generate(generate) => *generate,
            other => panic!("{other:?}"),
        }
    }

    fn refusal(text: &str) -> String {
        Envelope::parse(text.as_bytes())
            .unwrap()
            .request
            .unwrap_err()
            .message
    }

    #[test]
    fn templated_values_read_as_clean_ones() {
        let clean =
            r#"{"prompt":"hi","max_tokens":50,"temperature":0.5,"stream":true,"stop":["x"]}"#;
        let typed = "\u{feff} {\"prompt\":\"hi\",\"max_tokens\":\" 50.0\",\"temperature\":\"0.5\",\
                     \"stream\":\"True\",\"stop\":\"x\",\"seed\":\"\",\"model\":null,\"tools\":[]}\r\n";
        assert_eq!(generate(typed), generate(clean));
    }

    #[test]
    fn plain_text_is_a_prompt_and_blank_text_is_nothing() {
        assert_eq!(generate("hello\r\n"), generate(r#"{"prompt":"hello"}"#));
        assert!(Envelope::parse(b" \r\n").is_none());
    }

    #[test]
    fn mistakes_are_named() {
        for (request, cause) in [
            ("{'prompt': 'hi'}", "| to_json"),
            (r#"{"prompt":"hi""#, "one line"),
            (
                r#"{"prompt":"hi","max_token":5}"#,
                "Did you mean \"max_tokens\"",
            ),
            (r#"{"prompt":"hi","top_p":7}"#, "from 0 to 1"),
            (r#"{"prompt":"hi","temperature":"NaN"}"#, "\"temperature\""),
            (r#"{"prompt":"hi","raw":"hi"}"#, "exactly one"),
            (r#"{"prompt":"hi","session":"s"}"#, "\"session\""),
            (r#"{"raw":[1,-2]}"#, "-2"),
            (r#"{"op":"stats"}"#, "Did you mean \"status\""),
            (r#"{"op":"cancel"}"#, "\"id\""),
            (r#"{"messages":[{"role":"robot"}]}"#, "\"robot\""),
            (
                r#"{"messages":[{"role":"user","content":[{"type":"image_url"}]}]}"#,
                "image_url",
            ),
        ] {
            assert!(
                refusal(request).contains(cause),
                "{request}: {}",
                refusal(request)
            );
        }
    }

    #[test]
    fn an_oversized_request_keeps_its_address() {
        let text = format!(
            r#"{{"id":7,"reply_to":"t","prompt":"{}"}}"#,
            "a".repeat(MAX_REQUEST_BYTES)
        );
        let envelope = Envelope::parse(text.as_bytes()).unwrap();
        assert_eq!(envelope.id, Some(RequestId(7.into())));
        assert_eq!(envelope.reply_to.as_deref(), Some("t"));
        assert_eq!(envelope.request.unwrap_err().code, Code::TooLarge);
    }
}
