//! Reading a shell command just far enough to say what it calls, and writing one for a person to paste.

/// Words after which the next one is the program.
const PREFIXES: [&str; 13] =
    ["!", "{", "if", "then", "elif", "else", "while", "until", "do", "time", "env", "exec", "command"];

/// The first word of each simple command in `line`, each once. A word that needs expanding is left out.
pub fn programs(line: &str) -> Vec<String> {
    let mut programs = Vec::new();
    for command in simple_commands(line) {
        let words = shlex::split(command).unwrap_or_default();
        let program =
            words.into_iter().find(|word| !word.contains('=') && !PREFIXES.contains(&word.as_str()));
        let is_plain = |word: &String| !word.starts_with('-') && !word.contains(['$', '`', '*', '<', '>']);
        programs.extend(program.filter(|word| is_plain(word) && !programs.contains(word)));
    }
    programs
}

/// The program on `PATH` that `line` cannot do without, if that is plain to see. Any later one may be
/// brought by what comes before it.
pub fn leading_program(line: &str) -> Option<String> {
    const HARMLESS: [&str; 7] = ["cd", "set", "test", "[", "echo", "printf", "true"];
    let is_conditional =
        line.contains("||") || words(line).iter().any(|word| ["if", "!"].contains(&word.as_str()));
    let first = programs(line).into_iter().find(|program| !HARMLESS.contains(&program.as_str()))?;
    (!is_conditional && !line.contains("PATH=") && !first.contains('/')).then_some(first)
}

/// Every word of `line`, without its quotes.
pub fn words(line: &str) -> Vec<String> {
    simple_commands(line).into_iter().filter_map(shlex::split).flatten().collect()
}

/// `text` as one word of a command. It holds no backtick, so the command can stand between two of them.
#[doc(hidden)]
pub fn word(text: &str) -> String {
    let quote = |part: &str| shlex::try_quote(part).unwrap_or_default().into_owned();
    text.split('`').map(quote).collect::<Vec<_>>().join(r"$'\x60'")
}

/// The command that applies `verb`, which may include flags, to a step.
#[doc(hidden)]
pub fn step_command(verb: &str, run: &str, step: &str) -> String {
    let end_of_flags = if step.starts_with('-') { "-- " } else { "" };
    format!("remuda {verb} {run} {end_of_flags}{}", word(step))
}

fn simple_commands(line: &str) -> Vec<&str> {
    let mut quoting = Quoting::default();
    let ends_command = |c: char| {
        let was_plain = quoting == Quoting::default();
        quoting.read(c);
        was_plain && ";&|()\n".contains(c)
    };
    line.split(ends_command).collect()
}

/// Where a shell stands after reading some characters.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Quoting {
    /// The quote that is open.
    quote: Option<char>,
    after_backslash: bool,
}

impl Quoting {
    pub fn read(&mut self, c: char) {
        match (self.quote, c) {
            _ if self.after_backslash => self.after_backslash = false,
            (None | Some('"'), '\\') => self.after_backslash = true,
            (None, '"' | '\'') => self.quote = Some(c),
            (Some(open), _) if open == c => self.quote = None,
            _ => {}
        }
    }

    /// `text` as it must be written here for the shell to take it as it is.
    pub fn literal(self, text: &str) -> String {
        let quoted = shlex::try_quote(text).unwrap_or_default();
        match self.quote {
            Some(open) if quoted != text => format!("{open}{quoted}{open}"),
            _ => quoted.into_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_commands_program_is_found_and_no_argument() {
        let line = "cd api && CI=1 ./run 'a; b' | tee \"x|y\"; if ! env A=b make; then $EDITOR; fi\nmake";
        assert_eq!(programs(line), ["cd", "./run", "tee", "make", "fi"]);
    }

    #[test]
    fn only_a_program_that_nothing_could_supply_or_excuse_is_needed() {
        assert_eq!(leading_program("cd web && CI=1 pnpm test | tee log").as_deref(), Some("pnpm"));
        for line in ["./build && app", "lint || true", "! grep x y", "PATH=bin:$PATH tool", "test -f x"] {
            assert_eq!(leading_program(line), None, "{line}");
        }
    }

    #[test]
    fn a_steps_id_is_one_word_of_a_command_and_never_a_flag() {
        assert_eq!(step_command("diff", "r", "0.1"), "remuda diff r 0.1");
        assert_eq!(step_command("diff", "r", "$(a) b"), "remuda diff r '$(a) b'");
        assert_eq!(step_command("diff", "r", "-x"), "remuda diff r -- -x");
        assert_eq!(word("a`b"), r"a$'\x60'b");
    }
}
