"""The plan. Root's side never reads one."""
