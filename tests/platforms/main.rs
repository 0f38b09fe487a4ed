//! The `remuda` binary on each operating system. Unlike `e2e`, these tests compile everywhere. On Linux they also run
//! the Windows binary under Wine.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod fleet;
mod machine;
mod scenarios;

use self::machine::Machine;

/// Makes a test of each scenario, on the machine that `$machine` gives.
macro_rules! on {
    ($machine:expr; $($(#[$attribute:meta])* $scenario:ident,)*) => {
        $(#[test] $(#[$attribute])* fn $scenario() { crate::scenarios::$scenario(&$machine) })*
    };
}

mod native {
    use super::*;

    on! { Machine::native();
        the_self_test_passes,
        a_local_turn_gets_its_arguments_whole_and_its_exit_code_counts,
        a_stalled_turn_is_ended_with_its_grandchild,
        a_killed_node_leaves_nothing_running,
        a_detached_run_goes_on_and_other_commands_join_it,
        a_turn_that_passes_its_memory_limit_fails,
        a_local_run_cannot_ask_for_another_system,
        #[cfg(not(target_os = "linux"))] isolation_that_is_asked_for_fails_closed,
        #[cfg(windows)] an_argument_to_a_cmd_launcher_stays_text,
        #[cfg(windows)] a_fleet_s_node_takes_only_runs_that_ask_for_it,
    }

    #[test]
    fn a_plan_is_submitted_over_tls_and_followed() {
        let [client, controller, node] = [(); 3].map(|()| Machine::native());
        scenarios::a_plan_is_submitted_over_tls_and_followed(&client, &controller, &node);
    }

    /// It uses git, workspaces, merges and checks.
    #[test]
    fn the_demo_passes() {
        Machine::native().run(&["demo"], 0).says("Add the French greeting");
    }
}

#[cfg(target_os = "linux")]
mod wine {
    use super::*;

    on! { Machine::wine();
        #[ignore = "needs Wine"] the_self_test_passes,
        #[ignore = "needs Wine"] a_local_turn_gets_its_arguments_whole_and_its_exit_code_counts,
        #[ignore = "needs Wine"] a_stalled_turn_is_ended_with_its_grandchild,
        #[ignore = "needs Wine"] a_killed_node_leaves_nothing_running,
        #[ignore = "needs Wine"] a_detached_run_goes_on_and_other_commands_join_it,
        #[ignore = "needs Wine"] a_turn_that_passes_its_memory_limit_fails,
        #[ignore = "needs Wine"] a_local_run_cannot_ask_for_another_system,
        #[ignore = "needs Wine"] isolation_that_is_asked_for_fails_closed,
        #[ignore = "needs Wine"] an_argument_to_a_cmd_launcher_stays_text,
        #[ignore = "needs Wine"] a_fleet_s_node_takes_only_runs_that_ask_for_it,
    }

    #[test]
    #[ignore = "needs Wine"]
    fn windows_is_the_client_of_a_linux_fleet() {
        scenarios::a_plan_is_submitted_over_tls_and_followed(
            &Machine::wine(),
            &Machine::native(),
            &Machine::native(),
        );
    }

    #[test]
    #[ignore = "needs Wine"]
    fn windows_is_the_controller_of_a_linux_fleet() {
        scenarios::a_plan_is_submitted_over_tls_and_followed(
            &Machine::native(),
            &Machine::wine(),
            &Machine::native(),
        );
    }

    #[test]
    #[ignore = "needs Wine"]
    fn windows_is_a_node_of_a_linux_fleet() {
        scenarios::a_plan_is_submitted_over_tls_and_followed(
            &Machine::native(),
            &Machine::native(),
            &Machine::wine(),
        );
    }
}
