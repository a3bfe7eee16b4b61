//! The list of a repo's files, with their sizes and checksums.

use serde::Deserialize;

use super::checksum::{Checksum, fingerprint};
use super::error::PullError;
use super::hub::Hub;
use super::name::is_plain_path;
use super::progress::Report;

const MAX_PAGES: usize = 100;
const MAX_PAGE_BYTES: u64 = 16 << 20;
const MAX_FILES: usize = 100_000;

#[derive(Clone, Debug)]
pub struct RemoteFile {
    pub path: String,
    pub bytes: u64,
    pub checksum: Checksum,
}

#[derive(Deserialize)]
struct Item {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
    size: u64,
}

/// Every file on the main branch, by path. Also gives `hub.repo` the Hub's letter case.
pub fn list(hub: &mut Hub, report: Report) -> Result<Vec<RemoteFile>, PullError> {
    let what = format!("the list of files in {}", hub.repo);
    let mut url = hub.listing_url();
    let mut files = Vec::new();
    for _ in 0..MAX_PAGES {
        let (answer, page) = hub.read(&url, &what, MAX_PAGE_BYTES, report)?;
        let items: Vec<Item> = serde_json::from_slice(&page)
            .map_err(|error| hub.bad_answer(format!("it is not {what} ({error})")))?;
        files.extend(items.into_iter().filter_map(Item::into_file));
        if files.len() > MAX_FILES {
            break;
        }
        // The Hub redirects a name in the wrong case to the right one.
        if let Some((_, path)) = answer.uri.path().split_once("/api/models/") {
            hub.repo.respell(path.trim_end_matches("/tree/main"));
        }
        let Some(next) = answer.header("link").and_then(next_page) else {
            files.sort_by(|a, b| a.path.cmp(&b.path));
            files.dedup_by(|a, b| a.path == b.path);
            return Ok(files);
        };
        url = hub.resolve(&answer.uri, next)?.to_string();
    }
    Err(hub.bad_answer(format!("{what} does not end")))
}

/// Whether a new listing shows that `file` has changed. One that cannot be had shows nothing.
pub fn has_changed(hub: &Hub, file: &RemoteFile, report: Report) -> bool {
    let is_same = |now: &RemoteFile| now.path == file.path && now.checksum == file.checksum;
    list(&mut hub.clone(), report).is_ok_and(|files| !files.iter().any(is_same))
}

impl Item {
    fn into_file(self) -> Option<RemoteFile> {
        let (bytes, checksum) = match self.lfs {
            Some(large) => (large.size, Checksum::Sha256(large.oid.to_ascii_lowercase())),
            None => (self.size, Checksum::GitBlob(self.oid.to_ascii_lowercase())),
        };
        (self.kind == "file" && is_plain_path(&self.path)).then_some(RemoteFile {
            path: self.path,
            bytes,
            checksum,
        })
    }
}

/// The address in a header such as `<https://…>; rel="next"`.
fn next_page(links: &str) -> Option<&str> {
    links.split('<').find_map(|link| {
        let (address, parameters) = link.split_once('>')?;
        let is_next = parameters.replace('"', "").contains("rel=next");
        is_next.then_some(address)
    })
}

pub fn total_bytes<'a>(files: impl IntoIterator<Item = &'a RemoteFile>) -> u64 {
    let sizes = files.into_iter().map(|file| file.bytes);
    sizes.fold(0, u64::saturating_add)
}

/// An id that changes when any of the files does, or what is made of them.
pub fn id_of(files: &[RemoteFile], product: &str) -> String {
    let parts = files.iter().flat_map(|file| {
        let (Checksum::Sha256(hex) | Checksum::GitBlob(hex)) = &file.checksum;
        [file.path.as_str(), hex]
    });
    fingerprint(parts.chain([product]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_next_link_is_followed() {
        let links = r#"</a?c=1,2>; rel="prev", </b?c=3,4>; rel="next""#;
        assert_eq!(next_page(links), Some("/b?c=3,4"));
        assert_eq!(next_page(r#"</a>; rel="prev""#), None);
    }
}
