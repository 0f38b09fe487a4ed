//! Getting arguments to a program on Windows, where each program splits one command line by rules of its own.

use std::sync::LazyLock;

use regex::Regex;

/// Git's shell silently cuts an argument short at about 8 KiB.
const SHELL_ARGUMENT_BYTES: usize = 8000;

/// The last line of the `.cmd` file that npm writes for a package's program.
static NPM_LAST_LINE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?:^|\n|& "%_prog%" (?<flags>[^"%\n]*))"%dp0%\\(?<target>[^"%\n]+)" +%\*\s*$"#)
        .expect("it is valid")
});

/// What a `.cmd` file of npm's starts. Starting that directly avoids `cmd`, which takes no line break in an
/// argument and no more than 8,191 characters.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct NpmLauncher<'a> {
    /// `None` if the target is a program by itself.
    pub(super) node_flags: Option<Vec<&'a str>>,
    /// Relative to the file's folder.
    pub(super) target: &'a str,
}

impl<'a> NpmLauncher<'a> {
    /// `None` for any other file, which must be left to `cmd`.
    pub(super) fn parse(file: &'a str) -> Option<Self> {
        let line = NPM_LAST_LINE.captures(file).filter(|_| file.contains("CALL :find_dp0"))?;
        let node_flags = line.name("flags").map(|flags| flags.as_str().split_whitespace().collect());
        let target = line.name("target")?.as_str();
        let is_known = if node_flags.is_some() {
            file.contains(r#"SET "_prog=node""#)
        } else {
            target.ends_with(".exe")
        };
        is_known.then_some(Self { node_flags, target })
    }
}

/// One argument as Git's shell reads it. Unlike other programs, it expands wildcards and single quotes outside double
/// quotes, and halves every pair of backslashes inside them. `None` if it is too long.
pub(super) fn quoted_for_git_shell(argument: &str) -> Option<String> {
    let quoted = format!("\"{}\"", argument.replace('\\', r"\\").replace('"', "\\\""));
    (quoted.len() <= SHELL_ARGUMENT_BYTES).then_some(quoted)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    #[test]
    #[ignore = "needs npm"]
    fn the_launchers_that_npm_writes_are_seen_through() {
        let folder = tempfile::tempdir().unwrap();
        let launcher_of = |name: &str, content: &str| {
            fs::create_dir_all(folder.path().join("@some/cli")).unwrap();
            fs::write(folder.path().join("@some/cli").join(name), content).unwrap();
            let script = r#"npm=$(dirname "$(realpath "$(command -v npm)")")/..
                node -e 'require(process.argv[1])(process.argv[2], "it")' "$npm/node_modules/cmd-shim" "@some/cli/$0""#;
            let path = format!("{}:/usr/bin:/bin", std::env::var("REMUDA_TEST_TOOLS").unwrap());
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", script, name]).env_clear().env("PATH", path).env("HOME", folder.path());
            assert!(shell.current_dir(&folder).status().unwrap().success());
            fs::read_to_string(folder.path().join("it.cmd")).unwrap()
        };
        for (name, content, node_flags) in [
            ("a b.js", "#!/usr/bin/env node\n", Some(vec![])),
            ("b.js", "#!/usr/bin/env -S node --no-warnings=DEP0040\n", Some(vec!["--no-warnings=DEP0040"])),
            ("c.exe", "MZ", None),
        ] {
            let expected = NpmLauncher { node_flags, target: &format!(r"@some\cli\{name}") };
            assert_eq!(NpmLauncher::parse(&launcher_of(name, content)), Some(expected));
        }
        assert_eq!(NpmLauncher::parse(&launcher_of("d.py", "#!/usr/bin/env python\n")), None);
    }

    #[test]
    fn somebody_s_own_launcher_is_left_to_cmd() {
        assert_eq!(NpmLauncher::parse("set dp0=%~dp0\r\nset KEY=1\r\n\"%dp0%\\tool.exe\" %*\r\n"), None);
    }

    #[test]
    fn an_argument_for_git_s_shell_is_always_quoted_and_never_cut_short() {
        assert_eq!(quoted_for_git_shell("*").unwrap(), r#""*""#);
        assert_eq!(quoted_for_git_shell(r#"echo "a\\b""#).unwrap(), r#""echo \"a\\\\b\"""#);
        assert_eq!(quoted_for_git_shell(&"x".repeat(9000)), None);
    }
}
