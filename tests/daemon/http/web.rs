//! A daemon that serves HTTP, and a client that shows exactly what it sends.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use rustix::net::{AddressFamily, SocketType};
use serde_json::{Value, json};

use crate::harness::{Daemon, PATIENCE, merged, wait_for};
use crate::tiny::{Key, Tiny};

pub const ANY_PORT: [&str; 2] = ["--http", "127.0.0.1:0"];
pub const CHATS: [&str; 2] = ["/api/chat", "/v1/chat/completions"];

/// ChatML, but a prompt ends as its last message does, which picks the reply.
pub const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    <|im_start|>assistant\n{% if not enable_thinking %}<think></think>{% endif %}{{ messages[-1].content[-1:] }}";

/// Greets after `.`, calls a tool twice after `!`, thinks after `?` and gives JSON after `:`.
pub fn talker() -> Tiny {
    let calls = [
        "<tool_call>\n",
        "{\"name\": \"turn_on\", \"arguments\": {\"light\": \"bed\"}}",
        "\n</tool_call>",
        "\n<tool_call>\n",
        "{\"name\": \"turn_on\", \"arguments\": {\"light\": \"hall\"}}\n",
        "</tool_call>",
    ];
    let replies: [(u8, &[&str]); 4] = [
        (b'.', &["Good", " morning", " ☀"]),
        (b'!', &calls),
        (b'?', &["<think>", "Hmm", "</think>", "Yes"]),
        (b':', &["{\"people\":", "42}"]),
    ];
    Tiny::spelling(&replies, &[]).with("tokenizer.chat_template", Key::Text(TEMPLATE.into()))
}

pub fn chat(text: &str, extra: Value) -> Value {
    let messages = json!([{"role": "user", "content": text}]);
    merged(json!({"model": "tiny", "messages": messages}), extra)
}

pub struct Web {
    pub daemon: Daemon,
    pub address: SocketAddr,
}

impl Web {
    pub fn talking(arguments: &[&str]) -> Self {
        Self::serving(&talker(), arguments)
    }

    pub fn serving(model: &Tiny, arguments: &[&str]) -> Self {
        let arguments = [&ANY_PORT, arguments].concat();
        Self::of(Daemon::serving(model.bytes(), &arguments))
    }

    pub fn of(daemon: Daemon) -> Self {
        let address = wait_for("the HTTP port", || {
            let log = daemon.log();
            let (_, rest) = log.split_once("Serving HTTP on http://")?;
            rest.split_once(".\n")?.0.parse().ok()
        });
        Self { daemon, address }
    }

    /// From `127.0.0.last`.
    pub fn connect_from(&self, last: u8) -> TcpStream {
        let socket = rustix::net::socket_with(
            AddressFamily::INET,
            SocketType::STREAM,
            rustix::net::SocketFlags::CLOEXEC,
            None,
        );
        let socket = socket.unwrap();
        let from = SocketAddr::from((Ipv4Addr::new(127, 0, 0, last), 0));
        let to = SocketAddr::from((Ipv4Addr::LOCALHOST, self.address.port()));
        rustix::net::bind(&socket, &from).unwrap();
        rustix::net::connect(&socket, &to).unwrap();
        let stream = TcpStream::from(socket);
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    /// `start` is a method and a path.
    pub fn send_from(&self, last: u8, start: &str, headers: &[&str], body: &str) -> TcpStream {
        let mut head = format!("{start} HTTP/1.1\r\nContent-Length: {}\r\n", body.len());
        if !headers.iter().any(|header| header.starts_with("Host:")) {
            head += &format!("Host: {}\r\n", self.address);
        }
        head.extend(headers.iter().map(|header| format!("{header}\r\n")));
        let mut stream = self.connect_from(last);
        write!(stream, "{head}\r\n{body}").unwrap();
        stream
    }

    pub fn call(&self, start: &str, headers: &[&str], body: &str) -> Reply {
        Reply::read(self.send_from(1, start, headers, body))
    }

    pub fn get(&self, path: &str) -> Reply {
        self.call(&format!("GET {path}"), &[], "")
    }

    pub fn begin(&self, path: &str, body: &Value) -> TcpStream {
        self.send_from(1, &format!("POST {path}"), &[], &body.to_string())
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::read(self.begin(path, body))
    }
}

/// A response whose head has been read.
pub struct Reply {
    pub status: u16,
    head: String,
    stream: BufReader<TcpStream>,
}

impl Reply {
    pub fn read(stream: TcpStream) -> Self {
        let (mut stream, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            assert!(stream.read_line(&mut head).unwrap() > 0, "cut: {head}");
        }
        Self {
            status: head[9..12].parse().unwrap(),
            head,
            stream,
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut lines = self.head.lines();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn chunk(&mut self) -> Option<String> {
        let mut size = String::new();
        self.stream.read_line(&mut size).unwrap();
        let size = usize::from_str_radix(size.trim(), 16).unwrap();
        let chunk = self.take(size + 2)[..size].to_owned();
        (size > 0).then_some(chunk)
    }

    pub fn text(mut self) -> String {
        match self.header("content-length") {
            Some(length) => self.take(length.parse().unwrap()),
            None => std::iter::from_fn(|| self.chunk()).collect(),
        }
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let (status, text) = (self.status, self.text());
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The rest of a stream of either kind. OpenAI's last word comes as the text `[DONE]`.
    #[track_caller]
    pub fn parts(self) -> Vec<Value> {
        let is_events = self.header("content-type") == Some("text/event-stream");
        let (status, text) = (self.status, self.text());
        assert_eq!(status, 200, "{text}");
        let parse = |part: &str| match part {
            "[DONE]" => json!(part),
            _ => serde_json::from_str(part).unwrap(),
        };
        if !is_events {
            return text.lines().map(parse).collect();
        }
        let events = text.split_terminator("\n\n");
        let events = events.filter(|event| !event.starts_with(':'));
        Vec::from_iter(events.map(|event| parse(event.strip_prefix("data: ").unwrap())))
    }

    /// Gives the body of the error.
    #[track_caller]
    pub fn assert_refused(self, status: u16, cause: &str) -> Value {
        let (found, text) = (self.status, self.text());
        assert_eq!(found, status, "{text}");
        let body: Value = serde_json::from_str(&text).unwrap();
        assert!(error_of(&body).contains(cause), "no {cause:?} in {body}");
        body
    }

    fn take(&mut self, length: usize) -> String {
        let mut bytes = vec![0; length];
        self.stream.read_exact(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }
}

pub fn error_of(body: &Value) -> &str {
    let message = body["error"].as_str().or(body["error"]["message"].as_str());
    message.unwrap_or_default()
}

/// The answer in the parts of a chat on either API.
pub fn said(parts: &[Value]) -> String {
    let places = ["/message/content", "/choices/0/delta/content"];
    let texts = parts
        .iter()
        .flat_map(|part| places.map(|it| part.pointer(it)));
    texts.filter_map(|text| text?.as_str()).collect()
}
