//! The page, in a real browser. Some tests leave screenshots in `target/tmp`.

mod browser;
mod chat;
mod machine;
mod proxy;
mod with_models;

use crate::http::web::Web;
use browser::{Browser, ENTER};

fn url_of(web: &Web) -> String {
    format!("http://{}/", web.address)
}

fn open(web: &Web) -> Browser {
    let browser = Browser::visiting(&url_of(web));
    browser.wait_for_text("#state", "All is well");
    browser
}

/// Sends a message, and gives the text of its answer once that has ended.
#[track_caller]
fn converse(browser: &Browser, message: &str) -> String {
    let ended = || browser.each(".answer[aria-busy=false]", "1").len();
    let before = ended();
    browser.paste_in("#message", message);
    browser.type_in("#message", ENTER);
    browser.wait("the answer", || ended() > before);
    browser.text(".answer:last-child .text")
}
