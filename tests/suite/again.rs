//! Tests of other files again: in a busybox image, and in the cluster.

use crate::support::server::{IN_BUSYBOX, IN_CLUSTER};

macro_rules! again {
    ($(#[$attribute:meta])? [$($place:expr),*]) => {};
    ($(#[$attribute:meta])? [$($place:expr),*] $module:ident::$test:ident $($rest:tt)*) => {
        #[test]
        $(#[$attribute])?
        fn $test() {
            $($place.set(true);)*
            crate::$module::$test();
        }
        again! { $(#[$attribute])? [$($place),*] $($rest)* }
    };
}

/// Left out are those that need Python or Node, a file that root may not write, or the host workspace's own directories.
macro_rules! shell_and_file_tests {
    ($($head:tt)*) => {
        again! {
            $($head)*
            commands::output_and_exit_code_come_in_the_first_reply_in_both_forms
            commands::each_command_is_a_fresh_shell_with_closed_stdin_and_no_blocklist
            commands::large_input_to_a_command_that_ignores_or_echoes_it_does_not_hang
            commands::a_build_that_outlasts_the_cap_on_waiting_is_followed_over_several_calls
            commands::background_processes_stay_alive_are_listed_and_can_be_stopped
            commands::what_the_background_prints_later_is_kept
            commands::a_signal_reaches_the_whole_tree_and_no_other_job
            commands::a_job_that_ignores_a_signal_is_not_reported_as_stopped
            commands::a_timeout_ends_everything_and_is_named
            commands::a_terminal_serves_a_prompt
            commands::a_pipe_can_be_typed_into_and_closed
            commands::colours_and_progress_bars_come_back_as_plain_text
            commands::the_middle_of_long_output_can_be_read_without_a_rerun
            commands::a_hundred_thousand_cjk_characters_are_never_split
            files::what_is_written_reads_back_exactly
            files::a_reader_never_sees_half_a_write
            files::an_edit_changes_no_other_byte
            files::other_encodings_read_as_clean_text_and_refuse_what_they_cannot_hold
            files::edits_apply_all_or_none_and_say_why_not
            files::parallel_edits_of_one_file_all_apply
            files::a_huge_log_gives_exactly_the_lines_asked_for
            files::following_the_notices_reads_a_whole_file_with_very_long_lines
            files::images_come_back_as_images_scaled_down_when_large
            files::a_bad_path_gets_a_quick_error_that_names_the_cause
            files::a_listing_shows_type_and_size_and_honours_gitignore_when_it_recurses
            files::source_code_with_a_nul_in_a_string_is_read_and_edited
            files::a_name_that_is_nearly_right_is_shown
            files::a_very_long_line_can_be_passed_over
            files::a_small_photograph_is_turned_upright
        }
    };
}

/// The image comes from a registry with TLS and a password.
mod in_busybox {
    use super::*;

    shell_and_file_tests! { [IN_BUSYBOX] }
    // A pod's worker is its process 1, which no job can kill.
    again! { [IN_BUSYBOX] commands::a_lost_worker_is_named_and_the_output_so_far_is_kept }
}

mod in_a_pod {
    use super::*;

    shell_and_file_tests! { #[ignore = "it needs scripts/test --cluster"] [IN_BUSYBOX, IN_CLUSTER] }
    again! {
        #[ignore = "it needs scripts/test --cluster"]
        [IN_CLUSTER]
        sandboxes::stopping_ends_every_process_and_keeps_the_files_across_a_restart
        sandboxes::bad_input_leaves_nothing_half_made
        sandboxes::the_sandbox_scope_cannot_touch_the_host_workspace_or_its_jobs
        copies::a_tree_travels_between_any_two_workspaces_with_its_modes_and_links
        egress::traffic_leaves_only_as_the_sandbox_and_the_owner_allow
        lifecycle::what_the_owner_stops_says_so_and_stays_stopped
        notebook::python_keeps_its_variables_through_errors_and_each_cell_has_its_own_output_and_files
        peers::a_sandbox_reaches_its_peers_and_nothing_else
        run_code::the_owners_template_brings_its_files_and_programs
        share::twenty_megabytes_travel_each_way
        share::a_preview_works_when_the_application_closes_a_kept_connection
        snapshots::the_reply_names_the_jobs_that_were_ended_and_a_refusal_ends_none
        updates::network_is_given_to_running_jobs_and_taken_from_open_connections_and_outlasts_a_restart
        updates::repositories_are_given_with_the_scope_and_taken_from_running_jobs
    }
}
