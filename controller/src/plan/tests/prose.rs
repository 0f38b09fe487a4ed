use super::*;

pub(super) const PLAN: &str = "# Plan: Kiln alarm

## Context

The kiln overheats at night.

## Files to modify

- `src/kiln.rs`

## Changes

### Step 1: Read the probe in __init__.py

Poll it each second.

### Step 2: Sound the horn

- above 1300 degrees
- until someone presses the button

#### 1. The wiring

Use pin 4.

## Verification

1. Heat the kiln.
2. Listen.
";

const AROUND: [&str; 2] =
    ["# Kiln\n## Context\nIt overheats.\n", "## Verification\n- [ ] listen\n- [ ] look\n"];

fn document(middle: &str) -> Plan {
    plan(&AROUND.join(middle))
}

#[test]
fn numbered_headings_are_the_steps_and_the_rest_is_context() {
    let plan = plan(PLAN);
    assert_eq!(
        (plan.reading.name, titles(&plan)),
        ("prose", vec!["Read the probe in __init__.py", "Sound the horn"])
    );
    assert_eq!(plan.steps[1].after, [0]);
    assert!(plan.steps[1].text.ends_with("Use pin 4."));
    assert!(["overheats", "src/kiln.rs", "Listen."].iter().all(|words| plan.context.contains(words)));
    assert_eq!(plan.warnings, []);
}

#[test]
fn steps_are_found_however_they_are_numbered_or_listed() {
    for middle in [
        "## Phase 1 — Probe\nx\n### Step 1: Inner\nx\n## Phase 2 — Horn\n- y\n",
        "## Phase A: Probe\nx\n## Phase B: Horn\ny\n",
        "## 🔧 **Step 1:** Probe\nx\n## 🔧 **Step 2:** Horn\ny\n",
        "## Schritt 1: Probe\nx\n## Schritt 2: Horn\ny\n",
        "## Changes\n### 1. Probe\nx\n## Tests\n### 2) Horn\ny\n",
        "## Root cause\n### 1. Heat\nx\n### 2. Night\nx\n## Fix\n### 1. Probe\nx\n### 2. Horn\ny\n",
        "## 1. Goals\nx\n## 2. Implementation\n### 2.1 Probe\nx\n### 2.2 Horn\ny\n## 3. Risks\nz\n",
        "## Files to change\n### 1. Probe\nx\n### 2. Horn\ny\n",
        "## Plan\n**Step 1: Probe**\nx\n\n**Step 2:** Horn\ny\n",
        "## Step 1: Probe\nx\n## Step 2: Horn\ny\n## Step 3: Manual testing\n- [ ] z\n",
        "## Changes\n### Probe\nx\n### Horn\n- y\n",
        "## Approach\n- be careful\n## Steps\n1. **Probe**\n\n```c\nx\n```\n\n2. Horn\n",
        "## Changes\n### 1. A\nx\n### 2. B\nx\n### 3. C\nx\n## Build order\n1. Probe\n2. Horn\n",
        "## Changes\n### 1. The horn\nx\n### 2. The probe\nx\n## Build order\n1. Probe\n2. Horn\n",
        "## Changes\n### 1. Probe\nx\n### 2. Horn\nx\n## Build order\n1. The probe first\n2. Then the horn\n",
        "## 1. Probe\nx\n## 2. Horn\ny\n## 3. Files to add or edit\nz\n## 4. Out of scope this week\nz\n",
        "## 1. Probe\nx\n## 2. Horn\ny\n## 3. Do not\n- open the door\n",
        "## Phase 1: Probe\nx\n## Phase 2: Horn\ny\n## Future work\n### Phase 3: Lamp\nz\n",
        "## Step 1: Probe\nx\n## Step 2: Horn\ny\n## Step 3: Verify manually at the kiln\nz\n",
        "## Parts\n### 1. Sensor\nx\n### 2. Siren\nx\n## Implementation\n### Phase 1: Probe\nx\n### Phase 2: Horn\ny\n",
        "## Fixes already made\n1. Door\n2. Flue\n## Remaining improvements\n### Probe\nx\n### Horn\ny\n",
    ] {
        let plan = document(middle);
        assert_eq!((titles(&plan), doubted_lines(&plan)), (vec!["Probe", "Horn"], vec![]), "{middle}");
    }
}

#[test]
fn headings_with_only_bullets_are_steps_where_the_file_is_plainly_no_outline() {
    let read_as = |text: &str| plan(text).reading.name;
    let phases = "# T\n## Phase 1: A\n- a\n- b\n## Phase 2: B\n- c\n";
    assert_eq!(read_as(phases), "outline");
    assert_warns(&plan(phases), 3, "--format prose");
    assert_eq!(read_as(&phases.replace("Phase", "Step")), "prose");
    assert_eq!(read_as(&format!("{phases}## Verification\n- look\n")), "prose");
    assert_eq!(read_as(&format!("{}- d `accept: true`\n", phases.replace("Phase", "Step"))), "outline");
    assert_eq!(read_as("# T\n## Overview\nWords.\n## Steps\n1. a\n2. b\n"), "outline");
}

#[test]
fn a_step_that_says_it_is_done_does_not_run() {
    let plan = document("## Step 1: Probe ✅\nx\n## Step 2: Horn (done)\nx\n## Step 3: Mark it done\nx\n");
    assert_eq!(each(&plan, |step| step.done), [true, true, false]);
}

#[test]
fn a_closing_list_of_to_dos_is_ticked_by_the_last_step() {
    let text = "# T\n## Changes\n### 1. Probe\nx\n### 2. Horn\ny\n### To-dos\n- [ ] probe\n- [ ] horn\n";
    let plan = plan(text);
    assert_eq!((titles(&plan), doubted_lines(&plan)), (vec!["Probe", "Horn"], vec![]));
    assert_eq!(marked(text, &plan, 1), text.replace("[ ]", "[x]"));
}

#[test]
fn work_that_is_left_out_or_guessed_at_is_doubted() {
    for (middle, line) in [
        ("## Changes\n### 1. Probe\nx\n### 2. Horn\ny\n### The lamp\nz\n", 9),
        ("## Step 1: Probe\nx\n## Step 2: Horn\ny\n## Update the manual\nz\n", 8),
        ("## 1. Alarm concepts\nx\n## 2. Wiring\ny\n", 4),
        ("## Changes\n### Approach\nx\n### Horn\ny\n", 5),
        ("## Phase 1: Probe\nx\n## Phase 2: Horn (deferred)\ny\n", 6),
        ("## Option A: Horn\n### Step 1: Buy\nx\n## Option B: Lamp\n### Step 1: Wire\ny\n", 7),
        ("## Plan\n### Phase 1: Probe\nx\n### Phase 2: Horn\ny\n## 3. Safety\nz\n", 9),
        ("## Fault 1: Heat\nx\n## Fault 2: Noise\nx\n## Revised implementation plan\ny\n", 8),
        ("## Step 1: Everything\nx\n", 4),
        ("## Files\n- kiln.rs\n## Implementation details\n- The probe is slow.\n- The horn is loud.\n", 6),
        ("## Design\n### 1. Probe\nx\n### 2. Horn\ny\n", 5),
    ] {
        assert_eq!(doubted_lines(&document(middle)), [line], "{middle}");
    }
    let stray = plan("# T\n## Probe\nx\n## Horn\ny\n## Lamp\nz\n\n- a stray bullet\n");
    assert_eq!((stray.reading.name, doubted_lines(&stray)), ("outline", vec![9]));
}

#[test]
fn the_usual_ways_to_mark_a_step_as_finished_are_known() {
    let is_done = |first: &str| document(&format!("{first}\nx\n## Step 2: Horn\ny\n")).steps[0].done;
    for first in [
        "## ✅ Step 1: Probe",
        "## ~~Step 1: Probe~~",
        "## Step 1: Probe ✓",
        "## Step 1 (Done): Probe",
        "## Step 1: Probe (✅ COMPLETE)",
        "## Step 1: Probe — **done** ",
        "## Step 1: Probe ✅ Done (2026-03-04)",
        "## Step 1: Probe\n\n**Status:** Complete",
    ] {
        assert!(is_done(first), "{first}");
    }
    for first in [
        "## Step 1: Probe (not done)",
        "## Step 1: Auto-complete",
        "## Step 1 - Complete: the probe",
        "## Step 1: Show ✅ when cool",
        "## Step 1: Probe\nStatus: done except for the tests",
        "## Step 1: Probe ✅\n- [ ] calibrate",
    ] {
        assert!(!is_done(first), "{first}");
    }
    assert!(!document("## 🔧 Step 1: Probe\nx\n## ✅ Step 2: Test\ny\n").steps[1].done);
}

#[test]
fn a_checklist_beside_numbered_changes_tracks_them() {
    let text =
        "# T\n## Plan\n### 1. Probe\nx\n### 2. Horn\ny\n## Todo\n- [x] probe\n- [ ] horn\n## Risks\nz\n";
    let half = plan(text);
    assert_eq!((titles(&half), doubted_lines(&half)), (vec!["Probe", "Horn"], vec![]));
    assert_warns(&half, 8, "may be done again");
    assert!(half.steps[1].text.ends_with("left of the plan's to-dos."));

    let finished = plan(&marked(text, &half, 1));
    assert_eq!(each(&finished, |step| step.done), [true, true]);
    assert_eq!(finished.steps[1].fingerprint, half.steps[1].fingerprint);
}

#[test]
fn a_short_plan_is_its_one_section_of_work_and_never_its_files_or_checks() {
    for middle in ["## Fix\nPoll faster.\n", "## Files to modify\n- kiln.rs\n## Fix\nPoll faster.\n"] {
        let plan = document(middle);
        assert_eq!((titles(&plan), plan.reading.doubts.len()), (vec!["Fix"], 1), "{middle}");
    }
}

#[test]
fn a_planners_file_is_not_taken_for_an_outline_in_silence() {
    let at = |text| try_at(".cursor/plans/kiln.md", text).unwrap();
    let listed = at("# T\n## Scope\nx\n## Deliverables\n- probe\n- horn\n## Patterns\n- poll\n");
    assert_eq!((titles(&listed), listed.steps[1].after.clone()), (vec!["probe", "horn"], vec![0]));

    let unlisted = at("# T\n## Probe\n1. buy\n2. fit\n## Horn\nFit it.\n");
    assert_eq!((titles(&unlisted), doubted_lines(&unlisted)), (vec!["Probe", "Horn"], vec![2]));
    assert_eq!(at("# T\n## Probe\n- buy\n- fit\n").reading.name, "outline");
}

#[test]
fn a_remark_may_follow_a_label_and_a_manual_check_is_pointed_out() {
    let plan = document(
        "## Fault 1 (bad): Heat\nx\n## Fault 2: Manual test runner\ny\n## Fault 3: Manual test of the horn\nz\n",
    );
    assert_eq!(titles(&plan), ["Heat (bad)", "Manual test runner"]);
    assert_warns(&plan, 8, "left to you");
}

#[test]
fn a_chapter_after_those_that_close_the_work_is_doubted_unless_it_asks_for_something() {
    let doubted = |last: &str| {
        doubted_lines(&document(&format!("## 1. Panel layout\nx\n## 2. Non-goals\ny\n## 3. {last}\nz\n")))
    };
    assert_eq!(doubted("Glazes we looked at"), [8]);
    assert!(doubted("Update the manual").is_empty());
}

#[test]
fn phases_deep_inside_one_chapter_do_not_account_for_the_others() {
    let plan = document(
        "## 1. Probe\nx\n## 2. Manual pages\n### Phases to describe\n#### Phase 1: Warm\nx\n#### Phase 2: Cool\ny\n",
    );
    assert_eq!(doubted_lines(&plan), [4]);
}

#[test]
fn a_record_of_progress_never_hides_open_steps_or_repeats_finished_ones_in_silence() {
    let with =
        |record: &str| plan(&format!("## Step 1: Probe\nx\n## Step 2: Horn\ny\n## Progress\n{record}"));
    let begun = with("- [x] probe\n");
    assert_eq!(each(&begun, |step| step.done), [false, false]);
    assert_warns(&begun, 6, "may be done again");
    assert_eq!(each(&with("- [x] probe\n- [x] horn\n"), |step| step.done), [true, true]);

    let table = "| Step | State |\n|---|---|\n| Probe | ✅ Done |\n| Horn | not done |\n";
    assert_eq!(doubted_lines(&with(table)), [8]);
    assert!(doubted_lines(&with(&table.replace("✅ Done", "open"))).is_empty());
}
