"""The work of each stage. Stages hand over through the store, so any worker can run one."""
