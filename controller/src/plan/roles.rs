//! What a section is for, going by the words of its heading.

use super::labels::is_among;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// The plan's own title.
    Title,
    /// Holds the work: "Changes", "Implementation steps".
    Work,
    /// Is a piece of the work: "Add the reader", "Tests".
    Action,
    /// May hold the work, or only describe it: "Approach".
    Approach,
    /// Says in what order to do the work.
    Order,
    Files,
    Verification,
    Background,
    /// Explains, though some plans give their changes under it: "Architecture".
    Design,
    Unknown,
}

const VERBS: &str = "add create update remove delete rename move implement refactor replace write build \
    extract extend wire migrate modify make enable disable introduce convert rewrite configure install \
    register expose integrate bump clean document edit handle set split";
const ACTIONS: &str = "tests docs documentation migration cleanup";
const WORK: &str = "changes implementation steps tasks phases todo todos dos modifications milestones work \
    edits execution deliverables improvements";
const APPROACH: &str = "approach solution plan fix fixes strategy roadmap proposal";
const VERIFICATION: &str = "verification verify verifying validation criteria checklist manual qa completion";
const BACKGROUND: &str = "context background overview summary problem problems goal goals objective \
    objectives motivation note notes risk risks scope question questions decision decisions alternatives \
    assumptions constraints reference references current existing cause causes why considerations \
    dependencies prerequisites requirements future follow next rollback estimate estimated effort benefits \
    findings analysis tradeoffs offs unchanged not no example examples options cases outcome impact status \
    statistics mitigations conclusion dr already potential possible";
const DESIGN: &str = "design architecture flow diagram structure testing works behavior behaviour principles";
/// Words that add nothing to what a heading such as "Key files to modify" says.
const FILLER: &str = "a and of to be the for key critical relevant affected new modified changed change \
    changes created modify create edit update touch touched involved list steps plan final end e2e test tests \
    testing post implementation explicitly open out non known technical additional important design success \
    acceptance exit root state edge expected statement how what tl up ups trade considered smoke file files check checks \
    add or ideas feature project research executive";

/// The role, and whether the heading says nothing else: "Verification" does, "Input validation" does not.
pub(super) fn of(title: &str) -> (Role, bool) {
    let title = without_remark(title);
    let words = words(&title);
    // "Do not" heads a list of limits, while "Do not log tokens" is a change to make.
    if let ["out", "of", "scope", ..]
    | ["non", "goals", ..]
    | ["what", "not", "to", ..]
    | ["do", "not"]
    | ["do", "not", "do"]
    | ["don", "ts"] = words[..]
    {
        return (Role::Background, true);
    }
    let has = |list| words.iter().any(|word| is_among(word, list));
    let opens_with = |list| words.first().is_some_and(|word| is_among(word, list));
    let (role, own_words) = if words.len() > 1 && opens_with(VERBS) && !has("order") {
        (Role::Action, "")
    } else if has("implementation task tasks") && has("checklist") {
        (Role::Work, "task tasks checklist")
    } else if (has("test testing") && has("plan strategy approach how steps"))
        || has("definition") && has("done")
    {
        (Role::Verification, "strategy approach definition done")
    } else if has(VERIFICATION) {
        (Role::Verification, VERIFICATION)
    } else if has("file files") && !title.contains(['`', '/', '.']) {
        (Role::Files, "summary reference references existing")
    } else if has(BACKGROUND) {
        (Role::Background, BACKGROUND)
    } else if has("order sequence")
        && has("implementation execution operations work build suggested recommended")
    {
        (Role::Order, "")
    } else if let ["implementation", "architecture" | "design"] = words[..] {
        (Role::Design, DESIGN)
    } else if has(APPROACH) && !opens_with(WORK) && !words.ends_with(&["implementation", "plan"]) {
        (Role::Approach, APPROACH)
    } else if has(WORK) {
        (Role::Work, WORK)
    } else if has(DESIGN) {
        (Role::Design, DESIGN)
    } else if has(ACTIONS) {
        (Role::Action, "")
    } else {
        (Role::Unknown, "")
    };
    let is_expected = |word: &&str| is_among(word, own_words) || is_among(word, FILLER);
    (role, words.iter().all(is_expected))
}

/// Whether a title names a topic such as "Billing overview", going by the noun that it ends in.
pub(super) fn names_a_topic(title: &str) -> bool {
    let topics = "overview summary goal goals scope findings analysis considerations decisions concepts \
        background context architecture structure conventions principles recommendations";
    words(&without_remark(title)).last().is_some_and(|word| is_among(word, topics))
}

/// Whether a title promises remarks on the work, as "Key implementation details" does.
pub(super) fn names_details(title: &str) -> bool {
    let remarks = "detail details guidelines tips hints highlights";
    words(&without_remark(title)).last().is_some_and(|word| is_among(word, remarks))
}

/// Whether a title asks a person to try the result. "Manual test runner" is something to build.
pub(super) fn names_a_manual_check(title: &str) -> bool {
    let is_check = |word| is_among(word, "verification verify testing test tests qa check checks");
    match words(&without_remark(title))[..] {
        ["manually", check, ..] | [check, "manually", ..] => is_check(check),
        ["manual", check, next, ..] => is_check(check) && is_among(next, "in on of with against via"),
        _ => false,
    }
}

fn without_remark(title: &str) -> String {
    title.split('(').next().unwrap_or(title).to_lowercase()
}

fn words(title: &str) -> Vec<&str> {
    title.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect()
}

impl Role {
    /// Whether a section of this role is read, rather than done.
    pub(super) fn is_reference(self) -> bool {
        matches!(self, Self::Files | Self::Verification | Self::Background)
    }
}
