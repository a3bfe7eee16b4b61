//! `pilotlight man-pages`: a page for each command, and one for the config file.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::{Cli, Outcome};

const SOURCE: &str = concat!("pilotlight ", env!("CARGO_PKG_VERSION"));
const CONFIG: &str = include_str!("../../config/pilotlight.toml");
const FILES: [(&str, &str); 4] = [
    (
        "/etc/pilotlight/pilotlight.toml",
        "The service's settings; see pilotlight.toml(5).",
    ),
    (
        "/run/pilotlight/pilotlight.sock",
        "Its socket, for members of the group pilotlight.",
    ),
    ("/var/lib/pilotlight", "Its models and saved prompts."),
    ("/usr/share/doc/pilotlight", "The manual."),
];

#[derive(clap::Args)]
pub struct Args {
    /// The folder that gets man1/ and man5/, such as ~/.local/share/man
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(Args { folder }: Args) -> Outcome {
    write_pages(&folder).map_err(|error| {
        let folder = folder.display();
        format!("The pages cannot be written in {folder}: {error}. Name another folder.").into()
    })
}

fn write_pages(folder: &Path) -> io::Result<()> {
    let (commands, formats) = (folder.join("man1"), folder.join("man5"));
    fs::create_dir_all(&commands)?;
    fs::create_dir_all(&formats)?;

    let mut main = Cli::command().disable_help_subcommand(true);
    main.build();
    let man = |command: &Command| Man::new(command.clone()).source(SOURCE);
    for command in main.get_subcommands().filter(|it| !it.is_hide_set()) {
        man(command).generate_to(&commands)?;
    }
    let mut page = Vec::new();
    man(&main).render(&mut page)?;
    files_section().to_writer(&mut page)?;
    fs::write(commands.join("pilotlight.1"), page)?;
    fs::write(formats.join("pilotlight.toml.5"), config_page().render())
}

fn files_section() -> Roff {
    let mut section = Roff::new();
    section.control("SH", ["FILES"]);
    for (path, purpose) in FILES {
        section.control("TP", []).text([bold(path)]);
        section.text([roman(purpose)]);
    }
    section
}

/// The example config is the reference: each paragraph of it is a comment, and then its keys.
fn config_page() -> Roff {
    let mut page = Roff::new();
    page.control("TH", ["pilotlight.toml", "5", " ", SOURCE])
        .control("SH", ["NAME"])
        .text([roman("pilotlight.toml - the settings of pilotlight(1)")])
        .control("SH", ["DESCRIPTION"])
        .text([roman(
            "The value beside each key is an example, and not always its default.",
        )]);
    for paragraph in CONFIG.split("\n\n") {
        let (comment, rest): (Vec<_>, Vec<_>) = paragraph
            .lines()
            .partition(|line| *line == "#" || line.starts_with("# "));
        let (tables, keys): (Vec<_>, Vec<_>) =
            rest.into_iter().partition(|line| line.starts_with('['));
        for table in tables {
            page.control("SH", [table]);
        }
        if keys.is_empty() {
            page.control("PP", []);
        }
        for (index, key) in keys.iter().enumerate() {
            page.control(if index == 0 { "TP" } else { "TQ" }, []);
            page.text([bold(key.trim_start_matches('#'))]);
        }
        for line in comment {
            page.text([roman(line.get(2..).unwrap_or_default())]);
            if line.starts_with("#  ") {
                page.control("br", []);
            }
        }
    }
    page
}
