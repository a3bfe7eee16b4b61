//! What becomes of an installed model when its repo changes.

use std::fs;

use crate::checkpoint::Checkpoint;
use crate::home::Home;
use crate::hub::{Hub, REPO, gguf};

/// Makes this the only file of the repo.
fn publish(hub: &Hub, path: &str, contents: Vec<u8>) {
    hub.state().files = [(path.to_owned(), contents)].into();
}

#[test]
fn a_file_that_is_named_is_installed_beside_another_of_its_quant() {
    let hub = Hub::serving([("base-Q8_0.gguf", gguf(1, 64))]);
    let home = Home::new(&hub);
    home.pull("Acme/Chat/base-Q8_0.gguf").succeeds();
    let coder = "Acme/Chat/coder-Q8_0.gguf";
    for version in [2, 3] {
        publish(&hub, "coder-Q8_0.gguf", gguf(version, 64));
        home.pull(coder).succeeds();
        assert_eq!(home.listed("name"), [coder, "Acme/Chat:Q8_0"]);
    }
    home.run(&["rm", coder]).succeeds();
    home.holds(&gguf(1, 64));
}

#[test]
fn a_pull_that_replaces_a_model_says_so() {
    let hub = Hub::serving([("base-Q8_0.gguf", gguf(1, 64))]);
    let home = Home::new(&hub);
    for _ in 0..2 {
        assert!(!home.pull(REPO).succeeds().stderr.contains("Replaced"));
    }
    publish(&hub, "base-Q8_0.gguf", gguf(2, 64));
    home.pull(REPO)
        .succeeds()
        .says("Replaced Acme/Chat:Q8_0 with its new version");
    publish(&hub, "coder-Q8_0.gguf", gguf(3, 64));
    home.pull(REPO)
        .succeeds()
        .says("from base-Q8_0.gguf, with the model from coder-Q8_0.gguf");
    home.holds(&gguf(3, 64));
}

/// A GGUF file that the engine runs.
fn runnable() -> Vec<u8> {
    let home = Home::new(&Hub::serving(Checkpoint::llama3().files()));
    let pulled = home.pull(REPO).succeeds();
    assert!(!pulled.stderr.contains("cannot run"), "{}", pulled.stderr);
    fs::read(&home.listed("path")[0]).unwrap()
}

/// `model`, with a text in its metadata changed to another of the same length.
fn with_text(model: &[u8], old: &str, new: &str) -> Vec<u8> {
    let stored = [&(old.len() as u64).to_le_bytes(), old.as_bytes()].concat();
    let mut windows = model.windows(stored.len());
    let end = windows.position(|bytes| bytes == stored).unwrap() + stored.len();
    [&model[..end - old.len()], new.as_bytes(), &model[end..]].concat()
}

#[test]
fn a_version_that_cannot_run_is_installed_only_where_it_replaces_none_that_can() {
    let model = runnable();
    for (old, new, cause) in [
        ("llama", "camel", "the architecture \"camel\""),
        ("gpt-2", "gpt-9", "the pre-tokenizer \"gpt-9\""),
    ] {
        let hub = Hub::serving([("chat.gguf", model.clone())]);
        let home = Home::new(&hub);
        home.pull(REPO).succeeds();
        let newer = with_text(&model, old, new);
        publish(&hub, "chat.gguf", newer.clone());
        home.pull(REPO).fails().says("stays as it is").says(cause);
        home.holds(&model);

        home.run(&["rm", REPO]).succeeds();
        home.pull(REPO).succeeds().says("cannot run").says(cause);
        home.holds(&newer);
        publish(&hub, "chat.gguf", gguf(1, 64));
        home.pull(REPO)
            .succeeds()
            .says("cannot run")
            .says("Replaced");
    }
}

#[test]
fn an_installed_model_that_cannot_run_does_not_take_the_name_of_one_that_can() {
    let hub = Hub::serving([("base-Q8_0.gguf", runnable())]);
    let home = Home::new(&hub);
    home.pull(REPO).succeeds();
    publish(&hub, "coder-Q8_0.gguf", gguf(1, 64));
    home.pull("Acme/Chat/coder-Q8_0.gguf").succeeds();
    home.pull(REPO).fails().says("stays as it is");
    assert_eq!(home.files("gguf").len(), 2);
}
