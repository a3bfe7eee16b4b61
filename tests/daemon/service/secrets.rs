//! Credentials, and secrets on the command line.

use std::io::{Read, Write};

use super::serve;
use crate::commands::finish;
use crate::harness::{BINARY, Daemon, Home};
use crate::http::web::Web;

fn is_let_in(web: &Web, key: &str) -> bool {
    let (mut stream, mut reply) = (web.connect_from(1), String::new());
    write!(
        stream,
        "GET /api/tags HTTP/1.0\r\nAuthorization: Bearer {key}\r\n\r\n"
    )
    .unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply.contains("200 OK")
}

#[test]
fn a_credential_serves_by_its_usual_name_or_by_the_one_in_the_config() {
    let keys = ["sesame-usual", "sesame-named", "sesame-given"];
    let settings = [
        "log.level=debug",
        "http.api_key_file=door",
        "http.api_key=sesame-given",
    ];
    for (right, setting) in keys.into_iter().zip(settings) {
        let home = Home::new();
        std::fs::create_dir(home.path("credentials")).unwrap();
        home.write("credentials/http-api-key", "sesame-usual\n");
        home.write("credentials/door", "sesame-named");
        let mut command = serve(&home);
        command.args(["--http", "127.0.0.1:0", "--set", setting]);
        command.env("CREDENTIALS_DIRECTORY", home.path("credentials"));
        let web = Web::of(Daemon::spawn(home, command));
        assert_eq!(
            keys.map(|key| is_let_in(&web, key)),
            keys.map(|key| key == right)
        );
        assert!(!web.daemon.log().contains("sesame"));
    }
}

#[test]
fn an_empty_credential_is_named_by_its_file() {
    let home = Home::new();
    let key = home.write("http-api-key", "\n");
    let mut command = serve(&home);
    command.env("CREDENTIALS_DIRECTORY", key.parent().unwrap());
    let (status, _, error) = finish(command.args(["--http", "127.0.0.1:0"]));
    assert!(
        status == 1 && error.contains("/http-api-key is empty"),
        "{error}"
    );
}

#[test]
fn a_mistyped_setting_is_not_echoed() {
    let home = Home::new();
    for typed in [
        "mqtt.password:sesame",
        "mqtt.password sesame==",
        "mqtt.pasword=sesame",
    ] {
        let (status, _, error) = finish(home.command(BINARY).args(["serve", "--set", typed]));
        assert!(status == 2 && !error.contains("sesame"), "{error}");
    }
}
