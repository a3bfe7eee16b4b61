//! Tokens, proxies, and the Hub's refusals.

use crate::home::Home;
use crate::hub::{Fault, Hub, REPO, gguf};

fn hub() -> Hub {
    Hub::serving([("chat-Q8_0.gguf", gguf(1, 4096))])
}

#[test]
fn a_gated_repo_is_explained_and_opens_to_a_token() {
    let hub = hub();
    hub.state().gate = Some("hf_secret");
    let home = Home::new(&hub);
    home.pull(REPO)
        .fails()
        .says("Acme/Chat is gated")
        .says("HF_TOKEN");
    let home = home.with("HF_TOKEN", "hf_secret\n");
    home.pull("acme/chat").succeeds();
    home.holds(&gguf(1, 4096));
}

#[test]
fn the_token_may_be_a_credential() {
    let (hub, folder) = (hub(), tempfile::tempdir().unwrap());
    hub.state().gate = Some("hf_secret");
    std::fs::write(folder.path().join("hf-token"), "hf_secret\n").unwrap();
    let home = Home::new(&hub).with("CREDENTIALS_DIRECTORY", folder.path().to_str().unwrap());
    home.pull(REPO).succeeds();
}

#[test]
fn a_missing_or_private_repo_is_explained() {
    let refused = Home::new(&hub()).pull("Acme/Other").fails();
    refused
        .says("no model Acme/Other, or it is private")
        .says("HF_TOKEN");
}

#[test]
fn a_redirect_to_another_server_keeps_the_range_and_not_the_token() {
    let (hub, store) = (hub(), hub());
    hub.state().file_store = Some(store.url.clone());
    store.fail([Fault::Drop(100), Fault::Status(403)]);
    Home::new(&hub)
        .with("HF_TOKEN", "hf_secret")
        .pull(REPO)
        .succeeds();
    assert_eq!(store.downloads(), [0, 100, 100]);
    assert!(
        hub.state()
            .requests
            .iter()
            .all(|request| request.authorization.is_some())
    );
    assert!(
        store
            .state()
            .requests
            .iter()
            .all(|request| request.authorization.is_none())
    );
}

#[test]
fn redirects_that_never_end_are_an_error() {
    let hub = hub();
    hub.state().file_store = Some(hub.url.clone());
    Home::new(&hub).pull(REPO).fails().says("in circles");
}

#[test]
fn a_proxy_is_used_unless_the_host_is_exempt() {
    let (hub, proxy) = (hub(), hub());
    let home = || Home::new(&hub).with("HTTP_PROXY", &proxy.url);
    home().pull(REPO).succeeds();
    assert_eq!((hub.downloads().len(), proxy.downloads().len()), (0, 1));
    home().with("NO_PROXY", "127.0.0.1").pull(REPO).succeeds();
    assert_eq!((hub.downloads().len(), proxy.downloads().len()), (1, 1));
}

#[test]
fn a_machine_without_certificates_gets_an_error() {
    let hub = hub();
    let empty = tempfile::NamedTempFile::new().unwrap();
    let home = Home::new(&hub)
        .with("HF_ENDPOINT", &hub.url.replace("http:", "https:"))
        .with("SSL_CERT_FILE", empty.path().to_str().unwrap());
    home.pull(REPO)
        .fails()
        .says("No CA certificates")
        .says("SSL_CERT_FILE");
}

#[test]
fn a_malformed_variable_is_named_and_not_quoted() {
    let hub = hub();
    for variable in ["HF_ENDPOINT", "HF_TOKEN", "HF_HUB_DOWNLOAD_TIMEOUT"] {
        let home = Home::new(&hub).with(variable, "sec\nret");
        assert!(
            !home
                .pull(REPO)
                .fails()
                .says(variable)
                .stderr
                .contains("sec\n")
        );
    }
    assert!(hub.state().requests.is_empty());
}
