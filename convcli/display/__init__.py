"""What people and scripts read: summaries, tables and JSON.

Most modules here describe their output as a list of `document.Section`s, which `terminal.show` prints. Only this
package imports rich.
"""
