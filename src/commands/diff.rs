//! `diff`: what a run or a step changed.

use std::io::{self, IsTerminal};

use console::style;
use remuda_proto::v1 as pb;
use serde_json::{Value, json};

use crate::args::DiffArgs;
use crate::client::Client;
use crate::exit::Result;
use crate::output::{self, harmless};

pub(super) async fn run(client: &mut Client, args: &DiffArgs, as_json: bool) -> Result<()> {
    let request = pb::ReadDiffRequest {
        run_id: args.run.clone(),
        step_id: args.step.clone().unwrap_or_default(),
        stat: args.stat,
    };
    let read = client.call(async |c| {
        let mut stream = c.client.read_diff(request.clone()).await?.into_inner();
        let mut patches = Vec::new();
        while let Some(patch) = stream.message().await? {
            patches.push(patch);
        }
        Ok(patches)
    });
    let patches = read.await?;
    if as_json {
        output::print(json!({"run_id": args.run, "patches": patches.iter().map(to_json).collect::<Value>()}));
        return Ok(());
    }
    if patches.is_empty() {
        output::note("Nothing has changed.");
    }
    for patch in &patches {
        // `git apply` passes over lines that are no part of a patch.
        if patch.unfinished && args.step.is_none() {
            let heading = harmless(&format!("Unfinished work of step {}", patch.step_id));
            output::print_styled(format_args!("\n{}\n", style(heading).bold().yellow()));
        }
        print_patch(&patch.patch);
        if patch.outdated {
            output::note(format_args!(
                "warning: the node of step {} is not answering, so what its turn has not yet saved is left out",
                patch.step_id
            ));
        }
        if patch.truncated {
            output::note(format_args!(
                "warning: the patch is cut at 2 MiB; `remuda fetch {}` brings all of it into a clone",
                args.run
            ));
        }
    }
    Ok(())
}

fn to_json(patch: &pb::ReadDiffResponse) -> Value {
    json!({
        "step_id": (!patch.step_id.is_empty()).then_some(&patch.step_id),
        "unfinished": patch.unfinished,
        "patch": String::from_utf8_lossy(&patch.patch),
        "truncated": patch.truncated,
        "outdated": patch.outdated,
    })
}

/// A reviewer must see all that a file holds, so on a terminal its control characters are spelled out.
fn print_patch(patch: &[u8]) {
    if !io::stdout().is_terminal() {
        return output::print_content(patch);
    }
    for line in String::from_utf8_lossy(patch).lines() {
        let spelled = line.chars().map(|c| {
            let turns_text_around = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if (c.is_control() && c != '\t') || turns_text_around {
                c.escape_default().to_string()
            } else {
                c.to_string()
            }
        });
        let styled = style(spelled.collect::<String>());
        output::print_styled(match line.as_bytes() {
            [b'd', ..] | [b'+', b'+', b'+', b' ', ..] | [b'-', b'-', b'-', b' ', ..] => styled.bold(),
            [b'+', ..] => styled.green(),
            [b'-', ..] => styled.red(),
            [b'@', ..] => styled.cyan(),
            _ => styled,
        });
    }
}
