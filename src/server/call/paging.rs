//! Splits a list that can outgrow a reply into pages.

use serde::Serialize;

use crate::base::json::to_json;
use crate::protocol::error::Error;

/// With the notes that follow it, a page stays within the size of a reply.
const PAGE_BYTES: usize = 20_000;

pub struct Page<T> {
    pub items: Vec<T>,
    /// Each item as text.
    pub lines: Vec<String>,
}

impl<T: Serialize> Page<T> {
    /// Takes as many items as fit, and at least one.
    pub fn fill(items: impl Iterator<Item = T>) -> Self {
        let mut page = Self { items: Vec::new(), lines: Vec::new() };
        let mut bytes = 0;
        for item in items {
            let line = to_json(&item);
            bytes += line.len();
            if bytes > PAGE_BYTES && !page.items.is_empty() {
                break;
            }
            page.items.push(item);
            page.lines.push(line);
        }
        page
    }
}

pub fn bad_cursor() -> Error {
    Error::invalid("That is no cursor of this list. Leave it out for the first page.")
}
