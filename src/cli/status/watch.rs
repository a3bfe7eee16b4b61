//! `status --watch`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use console::{Term, style, truncate_str};
use tokio::signal::unix::SignalKind;

use super::{Args, json, text};
use crate::api::{Code, Error, Event, Status};
use crate::cli::Outcome;
use crate::cli::client::{Connection, Target};
use crate::cli::signals::on_signals;
use crate::cli::terminal::{hanging, harmless};

const PERIOD: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(5);
/// The alternate screen, which leaves what was on the terminal as it was.
const ENTER: &str = "\x1b[?1049h";
const LEAVE: &str = "\x1b[?1049l";
const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[2K";
const CLEAR_BELOW: &str = "\x1b[J";

pub fn run(args: &Args) -> Outcome {
    // A wrong flag is an error, and no state to wait out.
    args.target.config()?;
    let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    let redraws = !args.json && io::stdout().is_terminal() && !is_dumb;
    let endings = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::quit(),
    ];
    on_signals(&endings, move || {
        // The lock is kept, so that nothing more is drawn.
        let mut output = io::stdout().lock();
        if redraws {
            let _ = write!(output, "{LEAVE}").and_then(|()| output.flush());
        }
        std::process::exit(0);
    })?;

    let (mut daemon, mut shown, mut opening) = (None, None, if redraws { ENTER } else { "" });
    loop {
        let mut news = look(&args.target, &mut daemon);
        if let (Ok(status), false) = (&mut news, redraws) {
            status.keep_lasting();
        }
        let text = match news {
            Ok(status) if args.json => json(Event::Status(status)),
            Err(error) if args.json => json(Event::Error(Error::new(Code::Interrupted, error))),
            Ok(status) => text::describe(&status) + "\n",
            Err(error) => {
                let why = hanging(&harmless(&error.to_string()), 2);
                format!("{}\n  {why}\n\n", style("down").red().bold())
            }
        };
        let text = if redraws { frame(&text) } else { text };
        if shown.as_ref() != Some(&text) {
            let mut output = io::stdout().lock();
            write!(output, "{}{text}", std::mem::take(&mut opening))?;
            output.flush()?;
            shown = Some(text);
        }
        std::thread::sleep(PERIOD);
    }
}

/// Keeps the connection only while it works.
fn look(target: &Target, kept: &mut Option<Connection>) -> Outcome<Status> {
    let mut daemon = kept.take().map_or_else(|| target.knock(), Ok)?;
    daemon.socket().set_read_timeout(Some(PATIENCE))?;
    let status = daemon.status()?;
    *kept = Some(daemon);
    Ok(status)
}

/// As much as the screen holds, since scrolling would lose the first line, which matters most.
fn frame(text: &str) -> String {
    let (rows, columns) = Term::stdout().size();
    let room = usize::from(rows).saturating_sub(1);
    let footer = match text.lines().count().saturating_sub(room + 1) {
        0 => "Ctrl-C leaves.".to_owned(),
        more => format!("{more} more lines; `pilotlight status` shows all. Ctrl-C leaves."),
    };
    let footer = style(footer).dim().to_string();
    let lines = text.lines().take(room).chain([footer.as_str()]);
    let lines = lines.map(|it| format!("{CLEAR_LINE}{}", truncate_str(it, columns.into(), "…")));
    format!("{HOME}{}{CLEAR_BELOW}", Vec::from_iter(lines).join("\n"))
}
