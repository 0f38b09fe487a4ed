//! Cutting lists into pages. An empty token names the first page, and follows the last.

use std::str::FromStr;

use crate::bad_request::invalid;
use prost::Message;
use remuda_common::limits::MESSAGE_BYTES;
use tonic::Status;

/// A page stops growing here, which leaves room for one more of the largest item.
pub(super) const PAGE_BYTES: usize = MESSAGE_BYTES / 4;

/// The items on a page: when the request does not say, and at most.
#[derive(Clone, Copy)]
pub(super) struct PageSize {
    default: usize,
    most: usize,
}

impl PageSize {
    pub(super) const RUNS: Self = Self { default: 50, most: 200 };
    pub(super) const NODES: Self = Self { default: 200, most: 200 };
    pub(super) const USUAL: Self = Self { default: 1000, most: 1000 };

    pub(super) fn given(self, requested: u32) -> usize {
        if requested == 0 { self.default } else { self.most.min(requested as usize) }
    }
}

/// Counts the bytes of a page whose items may be large.
#[derive(Default)]
pub(super) struct PageBytes(usize);

impl PageBytes {
    /// Whether `item` still belongs on the page. The first always does.
    pub(super) fn admit(&mut self, item: &impl Message) -> bool {
        let has_room = self.0 < PAGE_BYTES;
        self.0 += item.encoded_len();
        has_room
    }
}

/// Reads a token that is a number.
pub(super) fn page_number<T: FromStr>(token: &str, first: T) -> Result<T, Status> {
    if token.is_empty() {
        Ok(first)
    } else {
        token.parse().map_err(|_| invalid("page_token", "is not one that this call gave"))
    }
}

/// Takes a page from `items`, which are in the order of their keys, and gives the token for the next.
pub(super) fn page<T>(
    items: impl IntoIterator<Item = T>,
    size: usize,
    key: impl Fn(&T) -> String,
) -> (Vec<T>, String) {
    let mut items = items.into_iter().peekable();
    let page: Vec<_> = items.by_ref().take(size).collect();
    let token = items.peek().and(page.last()).map(key).unwrap_or_default();
    (page, token)
}

/// As [`page`], for items with no key: the token is the number of them to skip.
pub(super) fn page_from<T>(items: impl Iterator<Item = T>, first: usize, size: usize) -> (Vec<T>, String) {
    let (page, token) = page(items.enumerate().skip(first), size, |(place, _)| (place + 1).to_string());
    (page.into_iter().map(|(_, item)| item).collect(), token)
}
