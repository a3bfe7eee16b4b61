//! What becomes of an installed model when its repo changes.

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
