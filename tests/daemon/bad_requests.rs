//! Each mistake gets its cause, and the connection goes on.

use serde_json::json;

use crate::harness::{Daemon, assert_error};
use crate::tiny::{Key, Tiny, VOCABULARY, words};

#[test]
fn one_connection_survives_every_kind_of_mistake() {
    let daemon = Daemon::babbling(&["--context", "1024"]);
    let file = daemon.home.path("tiny.gguf");
    let line = |request: serde_json::Value| request.to_string().into_bytes();
    let mut client = daemon.connect();
    for (request, code, cause) in [
        (b"{'prompt': 'hi'}".to_vec(), "bad_request", "| to_json"),
        (
            b"{\"prompt\": \"caf\xe9\"}".to_vec(),
            "bad_request",
            "UTF-8",
        ),
        (
            format!("{{\"tools\": {}", "[".repeat(100_000)).into_bytes(),
            "bad_request",
            "recursion limit",
        ),
        (
            line(json!({"prompt": "hi", "temprature": 0})),
            "bad_request",
            "Did you mean \"temperature\"",
        ),
        (line(json!({"raw": []})), "bad_request", "no tokens"),
        (
            line(json!({"raw": [VOCABULARY]})),
            "bad_request",
            "no token 511",
        ),
        (
            line(json!({"raw": words(0, 2048)})),
            "context_overflow",
            "has 2,048 tokens; the context of tiny holds 1,024",
        ),
        (
            line(json!({"op": "score", "raw": words(0, 1025)})),
            "context_overflow",
            "1,025",
        ),
        (
            line(json!({"prompt": "a".repeat(131_072)})),
            "context_overflow",
            "1,024",
        ),
        (
            line(json!({"prompt": "a".repeat(9 << 20)})),
            "too_large",
            "4.0 MiB",
        ),
        (
            line(json!({"prompt": "hi", "model": "some/other"})),
            "model_not_found",
            "pilotlight pull some/other",
        ),
        (
            line(json!({"prompt": "hi", "model": file})),
            "model_not_found",
            "not a model name",
        ),
    ] {
        client.write([&request[..], b"\n"].concat());
        assert_error(&client.event(), code, cause);
    }
    client.send(&json!({"prompt": "hi", "model": "tiny:latest", "max_tokens": "2"}));
    assert_eq!(client.event()["usage"]["completion"], 2);
    assert_eq!(daemon.status()["devices"][0]["restarts"], 0);
}

#[test]
fn a_template_that_raises_gets_merged_turns_or_gives_its_own_words() {
    let template = "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}\
        {{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}";
    let daemon = Daemon::serving(
        Tiny::babbling()
            .with("tokenizer.chat_template", Key::Text(template.into()))
            .bytes(),
        &[],
    );
    let render = |roles: [&str; 2]| {
        daemon.ask(json!({"op": "render", "messages": roles.map(|role| json!({"role": role, "content": "x"}))}))
    };
    let merged = render(["user", "user"]);
    assert_eq!(
        (&merged["text"], merged["notes"].as_array().unwrap().len()),
        (&json!("[x\n\nx]"), 1)
    );
    assert_error(
        &render(["assistant", "user"]),
        "bad_request",
        "Roles must alternate",
    );
}
