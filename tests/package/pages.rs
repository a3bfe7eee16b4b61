//! The completions, as the binary prints them.

use std::process::Command;

use crate::run::{BINARY, assert_says, output};

#[test]
fn bash_completes_commands_and_flags_but_not_hidden_commands() {
    let offers = |line: &str| {
        let script = r#"source <("$0" completions bash); COMP_WORDS=(pilotlight "$@"); COMP_CWORD=$#
            _pilotlight pilotlight "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
        output(
            Command::new("bash")
                .args(["-c", script, BINARY])
                .args(line.split(' ')),
        )
    };
    assert_eq!(offers("pu"), "pull");
    assert_eq!(offers("ask --max"), "--max-tokens");
    assert_eq!(offers("wor"), "");
}

#[test]
fn zsh_and_fish_get_scripts_of_their_own() {
    let script = |shell| output(Command::new(BINARY).args(["completions", shell]));
    assert!(script("zsh").starts_with("#compdef pilotlight"));
    assert_says(&script("Fish"), "complete -c pilotlight");
}
