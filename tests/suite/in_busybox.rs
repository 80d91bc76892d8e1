//! The tests of the shell and file tools again, in a busybox image from a registry with TLS and a password.
//!
//! Left out are those that need Python or Node, a file that root may not write, or the host workspace's own directories.

macro_rules! again {
    ($module:ident: $($test:ident)*) => {$(
        #[test]
        fn $test() {
            crate::support::server::IN_BUSYBOX.set(true);
            crate::$module::$test();
        }
    )*};
}

again! {
    commands:
    output_and_exit_code_come_in_the_first_reply_in_both_forms
    each_command_is_a_fresh_shell_with_closed_stdin_and_no_blocklist
    large_input_to_a_command_that_ignores_or_echoes_it_does_not_hang
    a_build_that_outlasts_the_cap_on_waiting_is_followed_over_several_calls
    background_processes_stay_alive_are_listed_and_can_be_stopped
    what_the_background_prints_later_is_kept
    a_signal_reaches_the_whole_tree_and_no_other_job
    a_job_that_ignores_a_signal_is_not_reported_as_stopped
    a_timeout_ends_everything_and_is_named
    a_lost_worker_is_named_and_the_output_so_far_is_kept
    a_terminal_serves_a_prompt
    a_pipe_can_be_typed_into_and_closed
    colours_and_progress_bars_come_back_as_plain_text
    the_middle_of_long_output_can_be_read_without_a_rerun
    a_hundred_thousand_cjk_characters_are_never_split
}

again! {
    files:
    what_is_written_reads_back_exactly
    a_reader_never_sees_half_a_write
    an_edit_changes_no_other_byte
    other_encodings_read_as_clean_text_and_refuse_what_they_cannot_hold
    edits_apply_all_or_none_and_say_why_not
    parallel_edits_of_one_file_all_apply
    a_huge_log_gives_exactly_the_lines_asked_for
    following_the_notices_reads_a_whole_file_with_very_long_lines
    images_come_back_as_images_scaled_down_when_large
    a_bad_path_gets_a_quick_error_that_names_the_cause
    a_listing_shows_type_and_size_and_honours_gitignore_when_it_recurses
    source_code_with_a_nul_in_a_string_is_read_and_edited
    a_name_that_is_nearly_right_is_shown
    a_very_long_line_can_be_passed_over
    a_small_photograph_is_turned_upright
}
