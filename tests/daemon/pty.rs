//! A command on a pseudo-terminal, as a person would run it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;
use std::sync::{Arc, Mutex};

use crate::harness::{BINARY, Home, Process, wait_for};

pub struct Terminal {
    pub process: Process,
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
    /// How much of the output has been expected already.
    seen: usize,
}

impl Terminal {
    pub fn pilotlight(home: &Home, arguments: &[&str]) -> Self {
        let mut command = home.command(BINARY);
        command.args(arguments).env_remove("NO_COLOR");
        Self::run(command)
    }

    pub fn run(mut command: Command) -> Self {
        let (mut outer, mut inner) = (0, 0);
        let size = libc::winsize {
            ws_row: 40,
            ws_col: 200,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        // SAFETY: each pointer is null or to a live value, and the new descriptors have no other owner.
        let (outer, inner) = unsafe {
            let made = libc::openpty(&mut outer, &mut inner, ptr::null_mut(), ptr::null(), &size);
            assert_eq!(made, 0);
            (File::from_raw_fd(outer), OwnedFd::from_raw_fd(inner))
        };
        // Copies are closed on exec, so that no other test's child holds them.
        let end = || inner.try_clone().unwrap();
        command.stdin(end()).stdout(end()).stderr(end());
        command.env("TERM", "xterm");
        let (keyboard, mut output) = (outer.try_clone().unwrap(), outer.try_clone().unwrap());
        drop((outer, inner));
        // SAFETY: both are plain system calls. They make Ctrl-C a signal, as under a shell.
        unsafe {
            command.pre_exec(|| {
                rustix::process::setsid()?;
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                Ok(())
            });
        }
        let screen = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::clone(&screen);
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                shared.lock().unwrap().extend(&bytes[..count]);
            }
        });
        Self {
            process: Process(command.spawn().unwrap()),
            keyboard,
            screen,
            seen: 0,
        }
    }

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Types at the next prompt. The editor asks for bracketed paste once it reads keys.
    #[track_caller]
    pub fn enter(&mut self, keys: &str) -> &mut Self {
        self.expect("\x1b[?2004h").press(keys)
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) -> &mut Self {
        let found = wait_for(&format!("{text:?} on the terminal"), || {
            let screen = self.screen.lock().unwrap();
            let mut places = screen[self.seen..].windows(text.len());
            places.position(|it| it == text.as_bytes())
        });
        self.seen += found + text.len();
        self
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned()
    }

    pub fn exit_status(&mut self) -> Option<i32> {
        wait_for("the command to end", || self.process.0.try_wait().unwrap()).code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The terminal got: {:?}", self.output());
        }
    }
}
