//! Records in the plan that a step is finished, and changes no other byte of the plan.

use std::path::{Path, PathBuf};
use std::{fs, io};

use remuda_common::limits::PLAN_BYTES;
use remuda_common::marks::{self, Mark, boxes};
use remuda_proto::v1 as pb;

use super::files;

/// What to change in a plan to record that a step is finished.
pub(crate) struct Tick {
    pub(super) path: String,
    /// The search for `lines` starts at a line that reads so when trimmed.
    anchor: String,
    /// Which such line, counted from 0.
    occurrence: u32,
    /// The lines whose boxes are to be ticked, trimmed.
    lines: Vec<String>,
    /// More to record as finished, wherever in the file it stands.
    marks: Vec<Mark>,
}

impl Tick {
    pub(super) fn from_wire(tick: &pb::Tick) -> Self {
        let pb::Tick { path, anchor, occurrence, lines, marks } = tick.clone();
        Self { path, anchor, occurrence, lines, marks: marks.iter().filter_map(Mark::from_wire).collect() }
    }
}

/// Returns the file, if it changed. A plan that was moved, rewritten or ticked already is left alone.
pub(crate) fn apply(root: &Path, tick: &Tick) -> io::Result<Option<PathBuf>> {
    let Some(path) = files::resolve_inside(root, &tick.path) else { return Ok(None) };
    let Some(ticked) = files::read_small(&path, 2 * PLAN_BYTES).and_then(|bytes| in_bytes(&bytes, tick))
    else {
        return Ok(None);
    };
    // A full disk must not leave half a plan, so the file is overwritten without being emptied.
    let file = fs::File::options().write(true).open(&path)?;
    io::Write::write_all(&mut &file, &ticked)?;
    file.set_len(ticked.len() as u64)?;
    Ok(Some(path))
}

fn in_bytes(bytes: &[u8], tick: &Tick) -> Option<Vec<u8>> {
    let text = decode(bytes)?;
    let marked = marks::set(in_text(&text, tick).as_ref().unwrap_or(&text), &tick.marks);
    (marked != text).then(|| encode_like(bytes, &marked))
}

/// `other` with the boxes ticked that turn `before` into `after`, if that is all that does.
pub(super) fn carry_over(before: &[u8], after: &[u8], other: &[u8]) -> Option<Vec<u8>> {
    let ticked = boxes::ticked_between(&decode(before)?, &decode(after)?)?;
    Some(encode_like(other, &marks::set(&decode(other)?, &ticked)))
}

/// Keeps the byte order mark and the line endings, so that the text can be saved again as it was.
fn decode(bytes: &[u8]) -> Option<String> {
    let in_utf16 = |read: fn([u8; 2]) -> u16| {
        let (pairs, []) = bytes.as_chunks() else { return None };
        String::from_utf16(&pairs.iter().copied().map(read).collect::<Vec<_>>()).ok()
    };
    match bytes {
        [0xff, 0xfe, ..] => in_utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => in_utf16(u16::from_be_bytes),
        _ => str::from_utf8(bytes).ok().map(str::to_owned),
    }
}

fn encode_like(original: &[u8], text: &str) -> Vec<u8> {
    match original {
        [0xff, 0xfe, ..] => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        [0xfe, 0xff, ..] => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => text.into(),
    }
}

fn in_text(text: &str, tick: &Tick) -> Option<String> {
    fn trimmed(line: &str) -> &str {
        line.trim_start_matches('\u{feff}').trim()
    }
    let mut lines: Vec<&str> = text.split_inclusive(['\n', '\r']).collect();
    let anchors = lines.iter().enumerate().filter(|(_, line)| trimmed(line) == tick.anchor);
    let start = anchors.map(|(index, _)| index).nth(tick.occurrence as usize)? + 1;
    let mut after = lines.split_off(start);
    let rest = after.split_off(task_length(&tick.anchor, &after));
    let mut wanted = std::collections::HashMap::<&str, usize>::new();
    tick.lines.iter().for_each(|line| *wanted.entry(line).or_default() += 1);
    let mut ticked = lines.concat();
    for line in after {
        match wanted.get_mut(trimmed(line)).filter(|count| **count > 0).zip(with_tick(line)) {
            Some((count, line)) => {
                *count -= 1;
                ticked.push_str(&line);
            }
            None => ticked.push_str(line),
        }
    }
    ticked.extend(rest);
    (ticked != text).then_some(ticked)
}

/// The lines up to the next task. Later tasks often have boxes that read the same, such as
/// "run the tests", which must stay open when the agent has already ticked its own.
fn task_length(anchor: &str, lines: &[&str]) -> usize {
    fn heading(line: &str) -> Option<(usize, String)> {
        let (marks, text) = line.trim().split_once(char::is_whitespace)?;
        let word = text.trim_start().chars().take_while(|c| c.is_alphabetic()).flat_map(char::to_lowercase);
        marks.bytes().all(|byte| byte == b'#').then(|| (marks.len(), word.collect()))
    }
    let Some((own_level, own_word)) = heading(anchor) else { return lines.len() };
    let is_task = |word: &str| word == "task" || word == "iteration";
    // As in the plan's own rules, a `### Task` runs on through `###` headings that are not tasks.
    let has_parts = own_level == 3 && is_task(&own_word) && anchor.contains(':');
    let mut fence = None;
    let ends = |line: &&str| {
        let mark = ["```", "~~~"].into_iter().find(|mark| line.trim_start().starts_with(mark));
        fence = if fence.is_none() { mark } else { fence.filter(|&open| mark != Some(open)) };
        let ends_task = |(level, word): (usize, String)| {
            level < own_level
                || (level == own_level && (!has_parts || (is_task(&word) && line.contains(':'))))
        };
        fence.is_none() && heading(line).is_some_and(ends_task)
    };
    lines.iter().position(ends).unwrap_or(lines.len())
}

fn with_tick(line: &str) -> Option<String> {
    let (before, rest) = line.split_once('[')?;
    let after = rest.strip_prefix(char::is_whitespace)?.strip_prefix(']')?;
    Some(format!("{before}[x]{after}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tick(occurrence: u32) -> Tick {
        let lines = ["- [ ] é", "- [ ] test"].map(String::from).into();
        Tick { path: "plan.md".into(), anchor: "### Task 1: A".into(), occurrence, lines, marks: Vec::new() }
    }

    #[test]
    fn only_the_boxes_change_however_the_file_was_saved() {
        let open =
            "\u{feff}### Task 1: A \r\n- [ ] é\r\n```\r\n# no heading\r\n```\r\n### Tests\r\n\t- [ ] test";
        let done = open.replace("[ ]", "[x]");
        let savers: [fn(&str) -> Vec<u8>; 3] = [
            |text| text.into(),
            |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ];
        for save in savers {
            assert_eq!(in_bytes(&save(open), &tick(0)), Some(save(&done)));
        }
    }

    #[test]
    fn another_tasks_box_with_the_same_words_stays_open() {
        let plan = "### Task 1: A\n- [x] test\n### Task 1: A\n- [ ] test\n";
        assert_eq!(in_text(plan, &tick(0)), None);
        let loose = Tick { anchor: "### Task 1 - A".into(), ..tick(0) };
        assert_eq!(in_text("### Task 1 - A\n- [x] test\n### Task 2 - B\n- [ ] test\n", &loose), None);
        assert_eq!(in_text(plan, &tick(1)), Some(plan.replace("[ ]", "[x]")));
    }

    #[test]
    fn ticks_are_carried_over_only_from_a_side_that_changed_nothing_else() {
        let (before, edited) = (b"- [ ] a\n- [ ] b\n", b"- [x] a\n  a note\n- [ ] b\n");
        let merged = carry_over(before, b"- [ ] a\n- [X] b\n", edited);
        assert_eq!(merged.as_deref(), Some(&b"- [x] a\n  a note\n- [x] b\n"[..]));
        assert_eq!(carry_over(before, edited, before), None);
    }

    #[test]
    fn a_missing_plan_or_one_outside_the_workspace_is_left_alone() {
        let (root, outside) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
        assert_eq!(apply(root.path(), &tick(0)).unwrap(), None);
        fs::write(&outside, "### Task 1: A\n- [ ] test\n").unwrap();
        std::os::unix::fs::symlink(&outside, root.path().join("plan.md")).unwrap();
        assert_eq!(apply(root.path(), &tick(0)).unwrap(), None);
    }
}
